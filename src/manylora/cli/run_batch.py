"""`manylora run-batch`: answer a file of requests, over any number of adapters."""

import argparse
import contextlib
import logging
import sqlite3
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from manylora.cli.serve import ModelParser, add_answer_flags, answer_options, lora_modules
from manylora.config.args import AsyncEngineArgs
from manylora.config.engine import EngineConfig
from manylora.errors import ConfigError, SourceError
from manylora.signals.logs import logging_to_stderr

if TYPE_CHECKING:
    from manylora.batch.ledger import Ledger


def main(argv: Sequence[str]) -> int:
    args = _parser().parse_args(argv)
    with logging_to_stderr("text"):
        _run(args)
    return 0


def _run(args: argparse.Namespace) -> None:
    args.model = args.base or args.model
    if not args.model:
        raise ConfigError("No model was given; name a folder, a Hub id or an s3:// URL.")
    for place in args.input_file, args.output_file:
        if "://" in place:
            raise ConfigError(
                f"{place} is a URL. A batch reads and writes local files, so that it can resume."
            )
    modules = {name: path for name, (path, _) in lora_modules(args.lora_modules or ()).items()}

    # Imported here so that --help and mistakes in the flags answer at once.
    from manylora.batch.ledger import Ledger

    try:
        ledger = Ledger(
            Path(args.input_file).expanduser(), Path(args.output_file).expanduser(), args.model
        )
        with contextlib.closing(ledger):
            if ledger.done < ledger.total:
                _answer(args, ledger, modules)
            ledger.publish()
    except OSError as error:
        raise SourceError(f"{error}. Mend that and run the same command, which resumes.") from None
    except sqlite3.OperationalError as error:
        raise SourceError(
            f"The index of the input's lines cannot be kept in a temporary file: {error}. Make "
            "room there, or set TMPDIR, and run the same command, which resumes."
        ) from None
    print(
        f"Wrote {ledger.total:,} results to {args.output_file}; {ledger.failed:,} are errors.",
        file=sys.stderr,
    )


def _answer(args: argparse.Namespace, ledger: "Ledger", modules: dict[str, str]) -> None:
    import uvloop
    from tqdm import tqdm

    from manylora.api.async_llm import AsyncLLM
    from manylora.batch.run import BatchRunner
    from manylora.frontend.identity import describe_engine
    from manylora.server.app import create_app
    from manylora.server.metrics.engine import Metrics
    from manylora.server.service import Service

    options = answer_options(args)
    window = 2 * (args.max_num_seqs or EngineConfig.max_num_seqs) * args.data_parallel_size
    with AsyncLLM.from_engine_args(AsyncEngineArgs.from_cli_args(args)) as engine:
        logging.getLogger("manylora").setLevel(logging.NOTSET)  # the bar tells the rest
        ledger.bind(
            describe_engine(engine) | {name: value for name, value in options.items() if value}
        )
        service = Service(
            engine=engine, metrics=Metrics(), max_pending_sequences=sys.maxsize, **options
        )
        batch = BatchRunner(engine, create_app(service), ledger, modules, window)
        seconds = 0.2 if sys.stderr.isatty() else 10
        with tqdm(
            total=ledger.total,
            initial=ledger.done,
            desc="Answered",
            unit=" lines",
            mininterval=seconds,
        ) as bar:
            batch.on_result = bar.update
            uvloop.run(batch.run())
    if batch.postponed:
        raise SourceError(
            f"{batch.postponed:,} lines could not run for now: {batch.outage} The others' results "
            f"are in {ledger.journal_path}; run the same command again to finish."
        )


def _parser() -> argparse.ArgumentParser:
    parser = ModelParser(
        "run-batch",
        "-i INPUT.jsonl -o OUTPUT.jsonl [--lora-modules NAME=PATH ...]",
        "Answer a file in OpenAI's batch format. After a stop, the same command resumes.",
    )
    group = parser.add_argument_group("batch")
    group.add_argument(
        "-i", "--input-file", required=True, metavar="FILE", help="one request a line"
    )
    group.add_argument(
        "-o",
        "--output-file",
        required=True,
        metavar="FILE",
        help="one result a line, in the same order",
    )
    add_answer_flags(group)
    return AsyncEngineArgs.add_cli_args(parser)
