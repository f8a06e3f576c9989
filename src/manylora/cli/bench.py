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
from manylora.bench.flags import count, number
from manylora.bench.plan import LLAMA_CPP, OURS, VLLM, VLLM_BASE
from manylora.bench.probes.table import PROBES
from manylora.bench.record import Recorder, load, new_record
from manylora.bench.shapes import SHAPES
from manylora.bench.subject import resolve_device
from manylora.bench.suites import traffic as traffic_suite
from manylora.bench.suites.offline import CPU_WORKLOADS, GPU_WORKLOADS, WORKLOADS
from manylora.bench.workloads import Workload
from manylora.config.args import EngineArgs
from manylora.config.flags import parse_object
from manylora.config.suggestions import SuggestingParser
from manylora.errors import ConfigError


def main(argv: Sequence[str]) -> int:
    parser = SuggestingParser(
        prog="manylora bench", description="Measure speed, and draw the results."
    )
    modes = parser.add_subparsers(dest="mode", required=True)
    _add_offline(modes)
    _add_online(modes)
    _add_traffic(modes)
    _add_chart(modes)
    _add_probes(modes)
    args, unknown = parser.parse_known_args(argv)
    if "serve_flags" in args:
        args.serve_flags = unknown
    elif unknown:
        parser.error(f"unrecognized arguments: {' '.join(unknown)}")
    return args.run(args, argv)


def _adapter(text: str) -> tuple[str, int | None]:
    name, _, rank = text.rpartition("=")
    return (name, count(rank)) if name else (text, None)


def _add_output(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--output",
        "-o",
        type=Path,
        default=Path(default),
        metavar="JSON",
        help="default: %(default)s",
    )


def _add_output_and_chart(parser: argparse.ArgumentParser, default: str) -> None:
    _add_output(parser, default)
    parser.add_argument(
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


def _finish(args: argparse.Namespace, recorder: Recorder) -> None:
    print(f"The results are in {args.output}.")
    if not chart.can_draw():
        print(f"For a chart, install matplotlib and run: manylora bench chart {args.output}")
    elif recorder.record["results"]:
        path = args.chart or args.output.with_suffix(".png")
        chart.draw([recorder.record], path)
        print(f"The chart is in {path}.")


def _listing(workloads: Sequence[Workload]) -> str:
    lines = "\n".join(f"  {workload.name:16}{workload.summary}" for workload in workloads)
    return f"workloads:\n{lines}\n\nbuilt-in shapes, with random weights:\n  {', '.join(SHAPES)}"


def _named(names: Sequence[str], workloads: Sequence[Workload]) -> list[Workload]:
    known = {workload.name: workload for workload in workloads}
    unknown = [name for name in names if name not in known]
    if unknown:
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
    _add_scratch(parser)


def _add_scratch(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--scratch",
        type=Path,
        metavar="DIR",
        help="keep the adapters and logs here, for later runs too",
    )


def _engine_settings(args: argparse.Namespace) -> dict[str, Any]:
    settings = parse_object(args.engine_args)
    fixed = sorted(settings.keys() & {"model", "device", "dtype"})
    if fixed:
        raise ConfigError(
            f"--engine-args has {fixed[0]}; set it with --{fixed[0]}, which the limits and peers "
            "follow."
        )
    return settings


@contextlib.contextmanager
def _scratch(args: argparse.Namespace) -> Iterator[Path]:
    if args.scratch:
        yield args.scratch.resolve()
        return
    with tempfile.TemporaryDirectory(prefix="manylora-") as scratch:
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
        help="default: the cpu- ones on a CPU, solo to loading on a GPU",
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
    add(
        "--llama-cpp",
        metavar="URL",
        help="time this llama-server too, which has the same model and enough adapters",
    )
    _add_engine(parser)
    add(
        "--repeats",
        type=count,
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
        type=count,
        metavar="N",
        help="cut each workload down to this many requests",
    )
    add("--max-prompt-tokens", type=count, metavar="N", help="cut each prompt down")
    add("--max-output-tokens", type=count, metavar="N", help="cut each output down")
    _add_output_and_chart(parser, "bench-offline.json")


def _run_offline(args: argparse.Namespace, argv: Sequence[str]) -> int:
    chosen = _named(list(dict.fromkeys(args.workloads)), WORKLOADS)
    _check_outputs(args)
    settings = _engine_settings(args)
    EngineArgs("any", **settings).resolved()
    device = resolve_device(args.device)
    workloads = []
    for workload in chosen or (CPU_WORKLOADS if device == "cpu" else GPU_WORKLOADS):
        model = (args.model if workload.batch.output_tokens else args.reranker) or workload.model
        workload = workload.limited(
            args.max_requests, args.max_prompt_tokens, args.max_output_tokens
        )
        workloads.append(replace(workload, model=model))
    peers = list(dict.fromkeys(args.peer))
    if args.llama_cpp:
        peers.append(LLAMA_CPP)
    recorder = Recorder(new_record("offline", argv), args.output)
    with _scratch(args) as scratch:
        options = offline.OfflineOptions(
            scratch=scratch,
            device=device,
            dtype=args.dtype,
            peers=peers,
            repeats=args.repeats,
            short_warmup=args.short_warmup,
            baseline=not args.no_baseline,
            peer_baseline=not args.no_peer_baseline,
            start_together=args.start_together,
            engine_settings=settings,
            vllm_settings=parse_object(args.vllm_args),
            llama_cpp_url=args.llama_cpp,
        )
        offline.OfflineRun(options, recorder).run(workloads)
    _finish(args, recorder)
    return 1 if recorder.record["failures"] else 0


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
        type=partial(number, infinite=True),
        default=[1, 10, 20, 40, math.inf],
        metavar="RATE",
        help="requests a second (default: 1 10 20 40 unlimited)",
    )
    add(
        "--seconds", type=number, default=20, help="of arrivals at each rate (default: %(default)s)"
    )
    add(
        "--requests",
        type=count,
        metavar="N",
        help="at each rate (default: by --seconds, and 512 for unlimited)",
    )
    add("--prompt-tokens", type=count, default=512, metavar="N", help="default: %(default)s")
    add("--output-tokens", type=count, default=128, metavar="N", help="default: %(default)s")
    add(
        "--zipf",
        type=partial(number, zero=True),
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
        type=number,
        default=600,
        metavar="SECONDS",
        help="for one request (default: %(default)s)",
    )
    add("--seed", type=count, default=1, help="for the arrivals and the choice of adapters")
    add("--label", help="the server's name in the chart (default: as it calls itself)")
    add("--card", help="the server's hardware, for the record")
    _add_output_and_chart(parser, "bench-online.json")


def _run_online(args: argparse.Namespace, argv: Sequence[str]) -> int:
    from manylora.bench import online

    _check_outputs(args)
    options = online.OnlineOptions(
        url=args.url,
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
    recorder = Recorder(new_record("online", argv) | {"card": args.card}, args.output)
    asyncio.run(online.sweep(options, recorder))
    _finish(args, recorder)
    return 1 if any(result["failed"] for result in recorder.record["results"]) else 0


def _add_traffic(modes: argparse._SubParsersAction) -> None:
    parser = modes.add_parser(
        "traffic",
        help="start a server and send it named workloads like real traffic",
        description=(
            "Start a server with 48 adapters, and time named workloads over HTTP, with and "
            "without them."
        ),
        epilog=_listing(traffic_suite.WORKLOADS),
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
    add(
        "--model",
        default=traffic_suite.MODEL,
        help="a shape, folder or Hub id (default: %(default)s)",
    )
    add(
        "--system",
        default=OURS,
        choices=(OURS, VLLM, VLLM_BASE),
        help="vllm runs with adapters, and vllm-base without",
    )
    _add_engine(parser)
    add(
        "--shrink",
        type=count,
        default=1,
        metavar="N",
        help="so many times fewer requests and tokens, for a trial",
    )
    add("--tenants", action="store_true", help="give each of the 48 adapters a tenant of its own")
    add("--temperature", type=float, help="for every request; at 10, no draft token stands")
    _add_output(parser, "bench-traffic.json")


def _run_traffic(args: argparse.Namespace, argv: Sequence[str]) -> int:
    from manylora.bench import traffic

    workloads = _named(args.workloads, traffic_suite.WORKLOADS) or [
        each for each in traffic_suite.WORKLOADS if each.name not in traffic_suite.ONLY_WHEN_NAMED
    ]
    _check_outputs(args)
    settings = _engine_settings(args)
    if args.system == OURS:
        EngineArgs("any", **settings).resolved()
    elif args.tenants:
        raise ConfigError(f"{args.system} has no tenants; leave out --tenants or --system.")
    recorder = Recorder(new_record("traffic", argv), args.output)
    with _scratch(args) as scratch:
        options = traffic.TrafficOptions(
            workloads=workloads,
            model=args.model,
            scratch=scratch,
            system=args.system,
            device=args.device,
            dtype=args.dtype,
            baseline=not args.no_baseline,
            shrink=args.shrink,
            tenants=args.tenants,
            temperature=args.temperature,
            engine_settings=settings,
        )
        traffic.run(options, recorder)
    print(f"The results are in {args.output}.")
    return 1 if any(result["failed"] for result in recorder.record["results"]) else 0


def _add_probes(modes: argparse._SubParsersAction) -> None:
    summary = "measure one part of the system, such as the router or an adapter's update"
    probes = modes.add_parser("probe", help=summary).add_subparsers(
        dest="probe", required=True, metavar="NAME"
    )
    for name, probe in PROBES.items():
        parser = probes.add_parser(
            name,
            help=probe.SUMMARY,
            description=probe.__doc__,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,  # some pass unknown flags on to the server
        )
        parser.set_defaults(run=_run_probe, chart=None)
        probe.add_flags(parser)
        _add_scratch(parser)
        _add_output(parser, f"bench-{name}.json")


def _run_probe(args: argparse.Namespace, argv: Sequence[str]) -> int:
    _check_outputs(args)
    recorder = Recorder(new_record("probe", argv), args.output)
    recorder.update(probe=args.probe, results=[])
    with _scratch(args) as scratch:
        PROBES[args.probe].run(args, scratch, recorder)
    print(f"The results are in {args.output}.")
    return 0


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
