"""`manylora bench`: measure speed offline or against a server, and draw the results."""

import argparse
import asyncio
import contextlib
import math
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from manylora.bench import chart, offline
from manylora.bench.record import Record, load, new_record
from manylora.bench.subject import SHAPES
from manylora.bench.traffic import workloads as traffic
from manylora.bench.workloads import CPU_WORKLOADS, GPU_WORKLOADS, WORKLOADS
from manylora.config.args import EngineArgs
from manylora.config.flags import parse_object
from manylora.errors import ConfigError


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="manylora bench", description="Measure speed, and draw the results."
    )
    modes = parser.add_subparsers(dest="mode", required=True)
    _add_offline(modes)
    _add_online(modes)
    _add_traffic(modes)
    _add_chart(modes)
    args = parser.parse_args(argv)
    return args.run(args, argv)


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 1 or more")
    return int(text)


def _number(text: str, *, zero: bool = False, infinite: bool = False) -> float:
    try:
        value = math.inf if text == "unlimited" else float(text)
    except ValueError:
        value = math.nan
    if not (0 < value < math.inf or (zero and value == 0) or (infinite and value == math.inf)):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a number {'of 0 or more' if zero else 'above 0'}"
        )
    return value


def _adapter(text: str) -> tuple[str, int | None]:
    name, _, rank = text.rpartition("=")
    return (name, _count(rank)) if name else (text, None)


def _add_outputs(parser: argparse.ArgumentParser, default: str) -> None:
    add = parser.add_argument
    add(
        "--output",
        "-o",
        type=Path,
        default=Path(default),
        metavar="JSON",
        help="default: %(default)s",
    )
    add(
        "--chart",
        type=Path,
        metavar="FILE",
        help="a .png or .svg (default: beside the JSON, if matplotlib is there)",
    )


def _check_outputs(args: argparse.Namespace) -> None:
    if args.output.suffix.lower() != ".json":
        raise ConfigError(f"--output is {args.output}; it must end in .json.")
    if args.chart:
        chart.check_target(args.chart)


def _finish(args: argparse.Namespace, record: Record) -> None:
    print(f"The results are in {args.output}.")
    if not chart.can_draw():
        print(f"For a chart, install matplotlib and run: manylora bench chart {args.output}")
    elif record["results"]:
        chart.draw([record], path := args.chart or args.output.with_suffix(".png"))
        print(f"The chart is in {path}.")


def _listing(workloads: Sequence[Any]) -> str:
    lines = "\n".join(f"  {workload.name:14}{workload.summary}" for workload in workloads)
    return f"workloads:\n{lines}\n\nbuilt-in shapes, with random weights:\n  {', '.join(SHAPES)}"


def _named(names: Sequence[str], workloads: Sequence[Any]) -> list[Any]:
    known = {workload.name: workload for workload in workloads}
    if unknown := [name for name in names if name not in known]:
        raise ConfigError(f"There is no workload {unknown[0]!r}; use {', '.join(known)}.")
    return [known[name] for name in names]


def _add_engine(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    add("--dtype", default="auto", choices=("auto", "float32", "bfloat16", "float16"))
    add(
        "--engine-args",
        default="{}",
        metavar="JSON",
        help="more settings, named as for manylora.LLM",
    )
    add("--no-baseline", action="store_true", help="leave out the cases without adapters")
    add(
        "--scratch",
        type=Path,
        metavar="DIR",
        help="keep the adapters and logs here, for later runs too",
    )


def _engine_settings(args: argparse.Namespace) -> dict[str, Any]:
    settings = parse_object(args.engine_args)
    if fixed := sorted(settings.keys() & {"model", "device", "dtype"}):
        raise ConfigError(
            f"--engine-args has {fixed[0]}; set it with --{fixed[0]}, which the limits and peers "
            "follow."
        )
    return settings


@contextlib.contextmanager
def _scratch(args: argparse.Namespace) -> Iterator[Path]:
    holder = (
        contextlib.nullcontext(args.scratch)
        if args.scratch
        else tempfile.TemporaryDirectory(prefix="manylora-")
    )
    with holder as scratch:
        yield Path(scratch).resolve()


def _add_offline(modes: argparse._SubParsersAction) -> None:
    parser = modes.add_parser(
        "offline",
        help="run named workloads through the Python API",
        description="Run named workloads through the Python API, with and without adapters.",
        epilog=_listing(WORKLOADS),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(run=_run_offline)
    add = parser.add_argument
    add(
        "workloads",
        nargs="*",
        metavar="WORKLOAD",
        help="default: the cpu- ones on a CPU, the others but moe- on a GPU",
    )
    add("--model", help="a shape, folder or Hub id in place of the workloads' generator")
    add("--reranker", help="a shape, folder or Hub id in place of the workloads' reranker")
    add(
        "--peer",
        choices=("peft", "vllm"),
        action="append",
        default=[],
        help="time this too; may be repeated",
    )
    add(
        "--vllm-args",
        default="{}",
        metavar="JSON",
        help="more settings for --peer vllm, named as for vllm.LLM",
    )
    _add_engine(parser)
    add(
        "--repeats",
        type=_count,
        metavar="N",
        help="timed passes of each case (default: 1 to 5, by workload)",
    )
    add(
        "--short-warmup",
        action="store_true",
        help="warm up on a few tokens of each adapter, not on a whole pass",
    )
    add("--no-peer-baseline", action="store_true", help="leave them out for peers only")
    add(
        "--start-together",
        action="store_true",
        help="start as many engines at once as the GPU holds",
    )
    add(
        "--max-requests",
        type=_count,
        metavar="N",
        help="cut each workload down to this many requests",
    )
    add("--max-prompt-tokens", type=_count, metavar="N", help="cut each prompt down")
    add("--max-output-tokens", type=_count, metavar="N", help="cut each output down")
    _add_outputs(parser, "bench-offline.json")


def _run_offline(args: argparse.Namespace, argv: Sequence[str]) -> int:
    chosen = _named(list(dict.fromkeys(args.workloads)), WORKLOADS)
    _check_outputs(args)
    settings = _engine_settings(args)
    EngineArgs("any", **settings).resolved()
    device = offline.resolve_device(args.device)
    workloads = []
    for workload in chosen or (CPU_WORKLOADS if device == "cpu" else GPU_WORKLOADS):
        model = (args.model if workload.batch.output_tokens else args.reranker) or workload.model
        workload = workload.limited(
            args.max_requests, args.max_prompt_tokens, args.max_output_tokens
        )
        workloads.append(replace(workload, model=model))
    record = new_record("offline", argv)
    with _scratch(args) as scratch:
        options = offline.Options(
            scratch=scratch,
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
            vllm_settings=parse_object(args.vllm_args),
        )
        offline.OfflineRun(options, record).run(workloads)
    _finish(args, record)
    return 1 if record["failures"] else 0


def _add_online(modes: argparse._SubParsersAction) -> None:
    parser = modes.add_parser(
        "online",
        help="sweep request rates against an OpenAI-compatible server",
        description=(
            "Sweep request rates against an OpenAI-compatible server, with Poisson arrivals."
        ),
        allow_abbrev=False,  # the saved command hides --api-key by that name
    )
    parser.set_defaults(run=_run_online)
    add = parser.add_argument
    add("url", metavar="URL", help="such as http://localhost:8000")
    add(
        "--adapters",
        nargs="+",
        type=_adapter,
        default=[],
        metavar="NAME[=RANK]",
        help="default: all that it lists",
    )
    add("--base", metavar="NAME", help="the base model's name (default: the first that it lists)")
    add("--no-baseline", action="store_true", help="do not measure the base model")
    add(
        "--rates",
        nargs="+",
        type=partial(_number, infinite=True),
        default=[1, 10, 20, 40, math.inf],
        metavar="RATE",
        help="requests a second (default: 1 10 20 40 unlimited)",
    )
    add(
        "--seconds",
        type=_number,
        default=20,
        help="of arrivals at each rate (default: %(default)s)",
    )
    add(
        "--requests",
        type=_count,
        metavar="N",
        help="at each rate (default: by --seconds, and 512 for unlimited)",
    )
    add("--prompt-tokens", type=_count, default=512, metavar="N", help="default: %(default)s")
    add("--output-tokens", type=_count, default=128, metavar="N", help="default: %(default)s")
    add(
        "--zipf",
        type=partial(_number, zero=True),
        default=0,
        metavar="S",
        help="the adapters' skew (default: 0, even)",
    )
    add(
        "--chat",
        action="store_true",
        help="send words to /chat/completions, not token ids to /completions",
    )
    add(
        "--extra-body",
        default="{}",
        metavar="JSON",
        help="more fields for each request; null removes one",
    )
    add("--api-key", help="default: OPENAI_API_KEY")
    add(
        "--timeout",
        type=_number,
        default=600,
        metavar="SECONDS",
        help="for one request (default: %(default)s)",
    )
    add("--seed", type=_count, default=1, help="for the arrivals and the choice of adapters")
    add("--label", help="the server's name in the chart (default: as it calls itself)")
    add("--card", help="the server's hardware, for the record")
    _add_outputs(parser, "bench-online.json")


def _run_online(args: argparse.Namespace, argv: Sequence[str]) -> int:
    from manylora.bench import online

    _check_outputs(args)
    options = online.Options(
        url=args.url,
        output=args.output,
        rates=tuple(dict.fromkeys(args.rates)),
        seconds=args.seconds,
        requests=args.requests,
        prompt_tokens=args.prompt_tokens,
        output_tokens=args.output_tokens,
        timeout=args.timeout,
        base=args.base,
        adapters=dict(args.adapters),
        zipf_exponent=args.zipf,
        baseline=not args.no_baseline,
        chat=args.chat,
        label=args.label,
        api_key=args.api_key or os.environ.get("OPENAI_API_KEY"),
        extra_body=parse_object(args.extra_body),
        seed=args.seed,
    )
    record = new_record("online", argv) | {"card": args.card}
    asyncio.run(online.sweep(options, record))
    _finish(args, record)
    return 1 if any(result["failed"] for result in record["results"]) else 0


def _add_traffic(modes: argparse._SubParsersAction) -> None:
    parser = modes.add_parser(
        "traffic",
        help="start a server and send it named workloads like real traffic",
        description=(
            "Start a server with 48 adapters, and time named workloads over HTTP, with and "
            "without them."
        ),
        epilog=_listing(traffic.WORKLOADS),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.set_defaults(run=_run_traffic, chart=None)
    add = parser.add_argument
    add(
        "workloads",
        nargs="*",
        metavar="WORKLOAD",
        help="may be repeated (default: all but penalties and stalls)",
    )
    add("--model", default="qwen3-4b", help="a shape, folder or Hub id (default: %(default)s)")
    systems = "manylora", "vllm", "vllm-base"
    add(
        "--system",
        default="manylora",
        choices=systems,
        help="vllm runs with adapters, and vllm-base without",
    )
    _add_engine(parser)
    add(
        "--shrink",
        type=_count,
        default=1,
        metavar="N",
        help="so many times fewer requests and tokens, for a trial",
    )
    add(
        "--output",
        "-o",
        type=Path,
        default=Path("bench-traffic.json"),
        metavar="JSON",
        help="default: %(default)s",
    )


def _run_traffic(args: argparse.Namespace, argv: Sequence[str]) -> int:
    from manylora.bench.traffic import run

    workloads = _named(args.workloads, traffic.WORKLOADS) or [
        each for each in traffic.WORKLOADS if each.default
    ]
    _check_outputs(args)
    settings = _engine_settings(args)
    if args.system == "manylora":
        EngineArgs("any", **settings).resolved()
    record = new_record("traffic", argv)
    with _scratch(args) as scratch:
        options = run.Options(
            workloads=workloads,
            model=args.model,
            scratch=scratch,
            output=args.output,
            system=args.system,
            device=args.device,
            dtype=args.dtype,
            baseline=not args.no_baseline,
            shrink=args.shrink,
            engine_settings=settings,
        )
        run.run(options, record)
    print(f"The results are in {args.output}.")
    return 1 if any(result["failed"] for result in record["results"]) else 0


def _add_chart(modes: argparse._SubParsersAction) -> None:
    parser = modes.add_parser(
        "chart", help="draw saved results", description="Draw saved results in one chart."
    )
    parser.set_defaults(run=_run_chart)
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="JSON", help="all offline, or all online")
    add(
        "--workloads",
        nargs="+",
        default=[],
        metavar="WORKLOAD",
        help="draw only these, in this order",
    )
    add(
        "--output",
        "-o",
        type=Path,
        default=Path("bench.png"),
        metavar="FILE",
        help=".png or .svg (%(default)s)",
    )


def _run_chart(args: argparse.Namespace, _: Sequence[str]) -> int:
    chart.draw([load(path) for path in args.files], args.output, args.workloads)
    print(f"The chart is in {args.output}.")
    return 0
