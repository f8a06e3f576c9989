"""`manylora adapters`: change and inspect the adapters of a running server or router."""

import argparse
import contextlib
import datetime
import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from manylora.cli.adapters_client import AdaptersClient
from manylora.config.suggestions import SuggestingParser
from manylora.errors import ConfigError, RequestError
from manylora.http.settings import keys_from_environment
from manylora.registry.records import Pointer, split_digest

_URL_VARIABLE = "MANYLORA_URL"
_DEFAULT_URL = "http://127.0.0.1:8000"
_DIGITS = 12
"""As many of a digest as a request needs."""


class _Outcome(NamedTuple):
    data: Any
    """What --json prints."""
    text: str


def main(argv: Sequence[str]) -> int:
    args = _parser().parse_args(argv)
    url = args.url or os.environ.get(_URL_VARIABLE) or _DEFAULT_URL
    key = args.api_key or next(iter(keys_from_environment()), None)
    with contextlib.closing(AdaptersClient(url, key, args.ca_certs, _with_progress)) as client:
        outcome = args.run(client, args)
    print(json.dumps(outcome.data, indent=2) if args.json else outcome.text)
    return 0


def _push(client: AdaptersClient, args: argparse.Namespace) -> _Outcome:
    digest = client.upload(args.name, Path(args.folder).expanduser(), args.pin)
    warnings = client.record(args.name).get("warnings", [])
    for warning in warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    data = {"name": args.name, "digest": digest, "warnings": warnings}
    return _Outcome(data, f"{args.name}@{digest[:_DIGITS]}")


def _list(client: AdaptersClient, args: argparse.Namespace) -> _Outcome:
    entries = sorted(client.entries(), key=lambda entry: entry["id"])
    rows = []
    for entry in entries:
        error = (entry.get("last_error") or "").partition("\n")[0]
        pointer = _shown(entry.get("alias") or entry["digest"])
        pinned = "yes" if entry["pinned"] else None
        rows.append([entry["id"], pointer, entry.get("rank"), entry.get("tier"), pinned, error])
    return _Outcome(entries, _table(["NAME", "SERVES", "RANK", "TIER", "PINNED", "ERROR"], rows))


def _versions(client: AdaptersClient, args: argparse.Namespace) -> _Outcome:
    record = client.record(args.name)
    rows = []
    for version in record["versions"]:
        created = datetime.datetime.fromtimestamp(version["created_at"], datetime.UTC)
        rows.append(
            [
                version["digest"][:_DIGITS],
                "yes" if version["current"] else None,
                f"{created:%Y-%m-%d %H:%M:%S}Z",
                version["author"],
                tqdm.format_sizeof(version["size"], "B"),
                version["source"],
            ]
        )
    text = _table(["DIGEST", "CURRENT", "CREATED", "AUTHOR", "SIZE", "SOURCE"], rows)
    if record["alias"]:
        text = f"{args.name} -> {_shown(record['alias'])}\n{text}"
    return _Outcome(record, text)


def _alias(client: AdaptersClient, args: argparse.Namespace) -> _Outcome:
    shares: dict[str, float] = {}
    for text in args.targets:
        target, share = _target_and_share(text)
        if target in shares:
            raise ConfigError(f"{target} is given twice. Give each target one share.")
        shares[target] = share
    client.alias(args.name, shares, replace=args.replace)
    return _pointer_now(client, args.name)


def _rollback(client: AdaptersClient, args: argparse.Namespace) -> _Outcome:
    if args.digest:
        digest = args.digest.rpartition("@")[2]
        if split_digest(f"{args.name}@{digest}")[1] is None:
            raise ConfigError(
                f"{args.digest!r} is not a digest. Give at least its first {_DIGITS} digits."
            )
        earlier: Pointer = digest
    else:
        earlier = _earlier_pointer(client, args.name)
    shares = earlier if isinstance(earlier, dict) else {f"{args.name}@{earlier}": 1.0}
    client.alias(args.name, shares, replace=True)
    return _pointer_now(client, args.name)


def _pull(client: AdaptersClient, args: argparse.Namespace) -> _Outcome:
    last_part = split_digest(args.model)[0].rpartition("/")[2]
    folder = Path(args.folder).expanduser() if args.folder else Path(last_part)
    name, digest = client.download(args.model, folder)
    data = {"name": name, "digest": digest, "folder": str(folder)}
    return _Outcome(data, f"{name}@{digest[:_DIGITS]} is in {folder}")


def _remove(client: AdaptersClient, args: argparse.Namespace) -> _Outcome:
    names = list(dict.fromkeys(args.names))
    for name in names:  # so that a slip in one removes none
        client.record(name)
    for name in names:
        client.unload(name)
    return _Outcome({"removed": names}, "\n".join(f"Removed {name}" for name in names))


def _earlier_pointer(client: AdaptersClient, name: str) -> Pointer:
    """Return what a name stood for before its last change."""
    versions = client.record(name)["versions"]
    for change in client.changes(name):
        if change["before"] is None:
            break
        if change["before"] != change["after"]:
            return change["before"]
    # A router's audit trail begins when it first meets a name.
    for version in versions:
        if not version["current"]:
            return version["digest"]
    raise RequestError(f"{name!r} has had no earlier version or target to go back to.")


def _pointer_now(client: AdaptersClient, name: str) -> _Outcome:
    record = client.record(name)
    data = {"name": name, "digest": record["digest"], "alias": record["alias"]}
    return _Outcome(data, f"{name} -> {_shown(record['alias'] or record['digest'])}")


def _target_and_share(text: str) -> tuple[str, float]:
    target, separator, share = text.removesuffix(",").rpartition("=")
    if not separator:
        return share, 1.0
    try:
        number = float(share.removesuffix("%"))
    except ValueError:
        number = -1
    if not 0 <= number < float("inf"):
        raise ConfigError(f"The share in {text!r} is not a number from 0 up. Write it as sql=90.")
    return target, number


def _shown(pointer: Pointer) -> str | None:
    if not isinstance(pointer, dict):
        return pointer and pointer[:_DIGITS]
    targets = []
    for target, share in pointer.items():
        name, digest = split_digest(target)
        shown = f"{name}@{digest[:_DIGITS]}" if digest else name
        if len(pointer) > 1:
            shown += f" ({100 * share / sum(pointer.values()):.3g}%)"
        targets.append(shown)
    return ", ".join(targets)


def _table(heads: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Nothing is cut to the terminal's width, so that names and digests can be copied."""
    lines = [list(heads), *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def _cell(value: object) -> str:
    """A path or an error is someone else's text, which must not steer the terminal."""
    text = "-" if value in (None, "") else str(value)
    return text if text.isprintable() else repr(text)


def _with_progress(pieces: Iterable[bytes], size: int) -> Iterator[bytes]:
    """The bar is drawn only on a terminal."""
    with tqdm(total=size, unit="B", unit_scale=True, disable=None, leave=False) as bar:
        for piece in pieces:
            yield piece
            bar.update(len(piece))


def _parser() -> argparse.ArgumentParser:
    parser = SuggestingParser(
        prog="manylora adapters",
        description="Change and inspect the adapters of a running server or router. Changes and "
        "`pull` need it to have --allow-runtime-lora. These flags may also follow the command.",
    )
    _add_common_flags(parser, hidden=False)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add_command(name: str, run: Any, summary: str) -> Any:
        command = commands.add_parser(name, help=summary, description=f"{summary.capitalize()}.")
        command.set_defaults(run=run)
        _add_common_flags(command, hidden=True)
        return command.add_argument

    add = add_command("push", _push, "upload a folder as a name's new version")
    add("name", metavar="NAME", help="a new name, or one to swap")
    add("folder", metavar="FOLDER", help="only the adapter's own files in it are sent")
    add("--pin", action=argparse.BooleanOptionalAction, help="keep it on the device")

    add_command("list", _list, "list the names, and what each serves")

    add = add_command("versions", _versions, "list a name's versions, the newest first")
    add("name", metavar="NAME", help="an adapter or an alias")

    add = add_command("alias", _alias, "share a name's requests among other names or versions")
    add("name", metavar="NAME", help="a new name, or an alias to point elsewhere")
    add("targets", nargs="+", metavar="TARGET[=SHARE]", help="such as sql@DIGEST=90 sql=10")
    add("--replace", action="store_true", help="let it take the place of an adapter of that name")

    add = add_command(
        "rollback", _rollback, "undo a name's last change; a second rollback redoes it"
    )
    add("name", metavar="NAME", help="an adapter or an alias")
    add("digest", nargs="?", metavar="DIGEST", help="go to this version instead")

    add = add_command("pull", _pull, "download a version's files, and check their digest")
    add("model", metavar="NAME[@DIGEST]", help="without a digest, the present version")
    add("folder", nargs="?", metavar="FOLDER", help="new or empty (default: the name's last part)")

    add = add_command("rm", _remove, "unload names, and delete their versions")
    add("names", nargs="+", metavar="NAME", help="adapters or aliases")
    return parser


def _add_common_flags(parser: argparse.ArgumentParser, hidden: bool) -> None:
    def add(flag: str, summary: str, **options: Any) -> None:
        if hidden:  # a command's default would replace a value that was given before it
            options.update(default=argparse.SUPPRESS)
        parser.add_argument(flag, help=argparse.SUPPRESS if hidden else summary, **options)

    add("--url", f"the server or router (default: ${_URL_VARIABLE}, or {_DEFAULT_URL})")
    add("--api-key", "default: $MANYLORA_API_KEY or $VLLM_API_KEY", metavar="KEY")
    add("--ca-certs", "authorities for an https server", metavar="FILE")
    add("--json", "print the result as JSON", action="store_true")
