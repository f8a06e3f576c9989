"""`manylora pull`: fetch bases and adapters ahead of time, as an init container would."""

import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from posixpath import join

from manylora.config.args import EngineArgs
from manylora.config.engine import EngineConfig
from manylora.config.flags import parse_size
from manylora.config.suggestions import SuggestingParser
from manylora.errors import ManyloraError, NotFoundError, UnavailableError
from manylora.frontend.rescaling import with_rescaling
from manylora.sources import DiskCache, identify
from manylora.sources.fetch import Fetcher, download_adapter, download_model
from manylora.sources.identity import MAX_BYTES
from manylora.sources.layout import ADAPTER_CONFIG, find_adapter, search
from manylora.sources.tree import Tree


def main(argv: Sequence[str]) -> int:
    parser = SuggestingParser(
        prog="manylora pull",
        description="Fetch bases and adapters into the caches that `manylora serve` reads. "
        "Prints a line for each, with tabs between its source, its local folder and an adapter's "
        "digest.",
    )
    parser.add_argument(
        "specs",
        nargs="*",
        metavar="SPEC",
        help="org/name[/subfolder][@revision], s3://... or a folder",
    )
    parser.add_argument(
        "--adapter-source",
        nargs="+",
        action="extend",
        default=[],
        help="fetch every adapter below it",
    )
    parser.add_argument(
        "--download-dir",
        help="the cache for S3 (default: $MANYLORA_CACHE_DIR or ~/.cache/manylora)",
    )
    parser.add_argument("--disk-cache-size", help="that cache's budget, such as 50GiB")
    parser.add_argument(
        "--max-adapter-bytes", default=MAX_BYTES, help="the largest adapter accepted"
    )
    parser.add_argument(
        "--no-weights", action="store_true", help="skip a base's weights, for --load-format dummy"
    )
    args = parser.parse_intermixed_args(argv)
    if not args.specs and not args.adapter_source:
        parser.error("name a base, an adapter or an --adapter-source")
    max_bytes = parse_size(args.max_adapter_bytes)
    cache = DiskCache(
        args.download_dir,
        None if args.disk_cache_size is None else parse_size(args.disk_cache_size),
    )
    fetcher = Fetcher(cache)

    def adapter(tree: Tree, folder: str) -> str:
        ref = identify(folder, download_adapter(tree, folder, max_bytes), max_bytes)
        return f"{join(str(tree), folder).rstrip('/')}\t{ref.path}\t{ref.digest}"

    def model_or_adapter(spec: str) -> str:
        tree = fetcher.open(spec)
        files = tree.list("").files
        if "config.json" in files and ADAPTER_CONFIG not in files:
            folder = download_model(tree, not args.no_weights)
            if not args.no_weights:  # so that a rescaled base starts without its original
                _recover_scales(spec, folder, cache)
            return f"{spec}\t{folder}"
        return adapter(tree, find_adapter(tree))

    def jobs() -> Iterator[Callable[[], str]]:
        yield from (partial(model_or_adapter, spec) for spec in args.specs)
        for tree in map(fetcher.open, args.adapter_source):
            folders = search(tree)[0]
            if not folders:
                raise NotFoundError(
                    f"No folder below {tree} has an {ADAPTER_CONFIG}. Check the address."
                )
            yield from (partial(adapter, tree, folder) for folder in folders)

    failed = False
    pool = ThreadPoolExecutor(4)
    try:
        for result in [pool.submit(job) for job in list(jobs())]:
            try:
                print(result.result(), flush=True)
            except ManyloraError as error:
                print(f"manylora pull: {error}", file=sys.stderr)
                failed = True
    finally:
        pool.shutdown(cancel_futures=True)
        cache.close()
    return int(failed)


def _recover_scales(spec: str, folder: Path, cache: DiskCache) -> None:
    rescaling = with_rescaling(EngineConfig(model=str(folder)), EngineArgs(spec), cache).rescaling
    if rescaling and rescaling.is_outage:
        raise UnavailableError(f"{spec} cannot be compared with its original. {rescaling.detail}")
