"""`manylora bench`: measure speed offline or against a server, and draw the results."""

import argparse
import contextlib
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from manylora.api.args import EngineArgs
from manylora.api.flags import parse_object
from manylora.bench import offline
from manylora.bench.record import new_record
from manylora.bench.subject import SHAPES
from manylora.bench.workloads import CPU_WORKLOADS, GPU_WORKLOADS
from manylora.errors import ConfigError


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="manylora bench", description="Measure speed, and draw the results.")
    modes = parser.add_subparsers(dest="mode", required=True)
    _add_offline(modes)
    args = parser.parse_args(argv)
    return args.run(args, argv)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _add_offline(modes: argparse._SubParsersAction) -> None:
    listing = "\n".join(f"  {workload.name:12}{workload.summary}" for workload in (*GPU_WORKLOADS, *CPU_WORKLOADS))
    parser = modes.add_parser(
        "offline",
        help="run named workloads through the Python API",
        description="Run named workloads through the Python API, with and without adapters.",
        epilog=f"workloads:\n{listing}\n\nbuilt-in shapes, with random weights:\n  {', '.join(SHAPES)}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(run=_run_offline)
    add = parser.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help="default: the cpu- ones on a CPU, the others on a GPU")
    add("--model", help="a shape, folder or Hub id in place of the workloads' generator")
    add("--reranker", help="a shape, folder or Hub id in place of the workloads' reranker")
    add("--peer", choices=("peft", "vllm"), action="append", default=[], help="time this too; may be repeated")
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add("--dtype", default="auto", choices=("auto", "float32", "bfloat16", "float16"))
    add("--engine-args", default="{}", metavar="JSON", help="more settings for manylora.LLM")
    add("--repeats", type=_count, metavar="N", help="timed passes of each case (default: 1 to 5, by workload)")
    add("--short-warmup", action="store_true", help="warm up on a few tokens of each adapter, not on a whole pass")
    add("--no-baseline", action="store_true", help="leave out the cases without adapters")
    add("--no-peer-baseline", action="store_true", help="leave them out for peers only")
    add("--start-together", action="store_true", help="start as many engines at once as the GPU holds")
    add("--max-requests", type=_count, metavar="N", help="cut each workload down to this many requests")
    add("--max-prompt-tokens", type=_count, metavar="N", help="cut each prompt down")
    add("--max-output-tokens", type=_count, metavar="N", help="cut each output down")
    add("--scratch", type=Path, metavar="DIR", help="keep the adapters and logs here, for later runs too")
    add("--output", "-o", type=Path, default=Path("bench-offline.json"), metavar="JSON", help="default: %(default)s")


def _run_offline(args: argparse.Namespace, argv: Sequence[str]) -> int:
    known = {workload.name: workload for workload in (*GPU_WORKLOADS, *CPU_WORKLOADS)}
    if unknown := [name for name in args.workloads if name not in known]:
        raise ConfigError(f"There is no workload {unknown[0]!r}; use {', '.join(known)}.")
    settings = parse_object(args.engine_args)
    if fixed := sorted(settings.keys() & {"model", "device", "dtype"}):
        raise ConfigError(f"--engine-args has {fixed[0]}; set it with --{fixed[0]}, which the limits and peers follow.")
    EngineArgs("any", **settings).resolved()
    device = offline.resolve_device(args.device)
    chosen = [known[name] for name in dict.fromkeys(args.workloads)]
    workloads = []
    for workload in chosen or (CPU_WORKLOADS if device == "cpu" else GPU_WORKLOADS):
        model = (args.model if workload.batch.output_tokens else args.reranker) or workload.model
        workload = workload.limited(args.max_requests, args.max_prompt_tokens, args.max_output_tokens)
        workloads.append(replace(workload, model=model))
    record = new_record("offline", argv)
    holder = contextlib.nullcontext(args.scratch) if args.scratch else tempfile.TemporaryDirectory(prefix="manylora-")
    with holder as scratch:
        options = offline.Options(
            scratch=Path(scratch).resolve(),
            output=args.output,
            device=device,
            dtype=args.dtype,
            peers=tuple(dict.fromkeys(args.peer)),
            repeats=args.repeats,
            short_warmup=args.short_warmup,
            baseline=not args.no_baseline,
            peer_baseline=not args.no_peer_baseline,
            start_together=args.start_together,
            engine_settings=settings,
        )
        offline.OfflineRun(options, record).run(workloads)
    print(f"Results are in {args.output}.")
    return 1 if record["failures"] else 0
