"""`manylora check`: is my adapter working?"""

import argparse
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path

from manylora.check import ENGINE_SETTINGS
from manylora.config.args import EngineArgs
from manylora.config.flags import parse_object
from manylora.config.suggestions import SuggestingParser
from manylora.errors import ManyloraError


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    flags = parser.parse_intermixed_args(argv)
    if not flags.url and (flags.model or flags.api_key):
        parser.error("--model and --api-key are for the server at --url")
    if flags.tolerance is not None and not 0 < flags.tolerance < math.inf:
        parser.error("--tolerance must be a number above 0")
    try:
        return _run(flags)
    except ManyloraError as error:
        if flags.json:
            print(
                json.dumps(
                    {"format": 1, "ok": False, "verdict": "error", "summary": str(error)}, indent=2
                )
            )
        raise


def _run(flags: argparse.Namespace) -> int:
    settings = {name: getattr(flags, name) for name in ENGINE_SETTINGS}
    args = EngineArgs(
        flags.base, **settings | {"hf_overrides": parse_object(flags.hf_overrides)}
    ).resolved()

    import transformers

    from manylora.check.run import check
    from manylora.check.subjects import Server

    # The reference's loading bars and its reports of heads that the adapter will fill would bury
    # the result.
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    name = flags.model or Path(flags.adapter).absolute().name.partition("@")[0]
    report = check(
        args,
        flags.adapter,
        prompts=flags.prompt,
        query=flags.query,
        image=flags.image,
        server=Server(flags.url, name, flags.api_key or os.environ.get("VLLM_API_KEY"))
        if flags.url
        else None,
        tolerance=flags.tolerance,
        reference_dtype=flags.reference_dtype,
    )
    print(report.to_json() if flags.json else report.to_text())
    return int(report.verdict != "ok")


def _parser() -> argparse.ArgumentParser:
    parser = SuggestingParser(
        prog="manylora check",
        description="List what an adapter changes, and compare its output with the base's, PEFT's "
        "and the merged model's. Exits 0 only if the adapter applies and agrees with PEFT.",
    )
    add = parser.add_argument
    add("base", metavar="BASE", help="a folder, a Hub id or an s3:// URL")
    add("adapter", metavar="ADAPTER", help="likewise")
    add(
        "--prompt",
        action="append",
        default=[],
        metavar="TEXT",
        help="in place of the samples; may be repeated",
    )
    add("--query", metavar="TEXT", help="for a cross-encoder: scored against each prompt")
    add(
        "--image",
        metavar="FILE",
        help="shown before the first prompt (default: a drawn one, if the adapter is on the tower)",
    )
    add("--json", action="store_true", help="print the report as JSON")
    add("--tolerance", type=float, help="the largest mean gap to PEFT (default: by task and dtype)")
    add(
        "--reference-dtype", choices=("float32", "bfloat16"), default="float32", help="PEFT's dtype"
    )

    add = parser.add_argument_group("a running server").add_argument
    add(
        "--url", help="check this OpenAI-compatible server, such as vLLM, instead of a local engine"
    )
    add(
        "--model",
        metavar="NAME",
        help="the adapter's name there (default: the last part of ADAPTER)",
    )
    add("--api-key", help="default: $VLLM_API_KEY")

    add = parser.add_argument_group("as for manylora serve").add_argument
    add("--dtype", help="with --url, the server's: float32 tightens the tolerance")
    add("--quantization", "-q")
    add("--quantize-experts", action="store_true")
    add("--original-model")
    add("--ignore-rescaling", action="store_true")
    add("--device")
    add("--revision")
    add("--runner")
    add("--convert")
    add("--hf-overrides", default="{}")
    add("--trust-remote-code", action="store_true")
    add("--max-adapter-bytes")
    return parser
