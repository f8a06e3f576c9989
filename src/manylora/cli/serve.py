"""`manylora serve`: a base model and its adapters behind an OpenAI-compatible API."""

import argparse
import json
import logging
import os
import threading
from collections.abc import Sequence
from typing import Any

from manylora.chat.replies.formats import TOOL_FORMATS, named_tools
from manylora.config.args import AsyncEngineArgs
from manylora.config.flags import add_flag
from manylora.config.parser import FlexibleArgumentParser
from manylora.config.vllm_flags import SERVER_FLAGS, add_vllm_flags, check_vllm_flags
from manylora.errors import ConfigError
from manylora.http.settings import HttpSettings
from manylora.registry.settings import RegistrySettings
from manylora.server.base_name import public_name
from manylora.signals.logs import logging_to_stderr
from manylora.sources.mix import mix_spec
from manylora.version import __version__

logger = logging.getLogger(__name__)

_EXIT_SECONDS = 3


def main(argv: Sequence[str]) -> int:
    args = _parser().parse_args(argv)
    with logging_to_stderr(args.log_format):
        _serve(args)
    # Python waits at its exit for the threads of boto3 and huggingface_hub, whose downloads cannot
    # be called off.
    deadline = threading.Timer(_EXIT_SECONDS, os._exit, [0])
    deadline.daemon = True
    deadline.start()
    return 0


def _serve(args: argparse.Namespace) -> None:
    check_vllm_flags(vars(args), SERVER_FLAGS)
    args.model = args.base or args.model
    modules = lora_modules(args.lora_modules or ())
    registry_settings = RegistrySettings.from_flags(args)

    logger.info("Starting manylora %s", __version__)
    # Imported here so that --help and mistakes in the flags answer at once.
    from manylora.http.listener import HttpListener
    from manylora.server.lifecycle import run

    unlisted_base_name = None
    if args.tenants and args.model and not args.served_model_name:
        unlisted_base_name = args.model
        args.served_model_name = [public_name(args.model)]

    updating = os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "").strip().lower() in (
        "1",
        "true",
    )
    run(
        AsyncEngineArgs.from_cli_args(args),
        HttpListener(HttpSettings.from_flags(args)),
        modules,
        registry_settings,
        unlisted_base_name=unlisted_base_name,
        allow_runtime_lora=updating if args.allow_runtime_lora is None else args.allow_runtime_lora,
        **answer_options(args),
    )


class ModelParser(FlexibleArgumentParser):
    def __init__(self, command: str, flags: str, description: str) -> None:
        super().__init__(
            f"manylora {command}",
            f"%(prog)s MODEL {flags} [options]",
            description,
            allow_abbrev=False,
        )
        self.add_argument(
            "base", nargs="?", metavar="MODEL", help="a folder, a Hub id or an s3:// URL"
        )


def _parser() -> argparse.ArgumentParser:
    parser = ModelParser(
        "serve",
        "[--lora-modules NAME=PATH ...] [--config FILE.yaml]",
        "Serve a base model and its LoRA adapters. A request picks an adapter by its `model` "
        "field.",
    )
    group = parser.add_argument_group("serving")
    add_answer_flags(group)
    add_flag(
        group,
        "allow_runtime_lora",
        type=bool,
        help="let clients load, upload and unload adapters, and pause",
    )
    add_vllm_flags(group, SERVER_FLAGS)
    RegistrySettings.add_flags(parser)
    HttpSettings.add_flags(parser)
    return AsyncEngineArgs.add_cli_args(parser)


def add_answer_flags(group: Any) -> None:
    """Those that run-batch has too."""
    group.add_argument(
        "--lora-modules",
        nargs="+",
        action="extend",
        metavar="NAME=PATH",
        help='adapters to load at the start; also as JSON: {"name": ..., "path": ..., '
        '"pinned": true}, '
        'or {"name": ..., "mix": {"NAME": WEIGHT, ...}}',
    )
    add_flag(
        group,
        "trust_request_chat_template",
        type=bool,
        help="let a request bring its own chat template",
    )
    add_flag(
        group,
        "return_tokens_as_token_ids",
        type=bool,
        help="write tokens in logprobs as token_id:N",
    )
    add_flag(
        group,
        "tool_call_parser",
        metavar="FORMAT",
        help=f"{TOOL_FORMATS} (default: as the template shows)",
    )


def answer_options(args: argparse.Namespace) -> dict[str, Any]:
    return {
        "trust_request_chat_template": bool(args.trust_request_chat_template),
        "return_tokens_as_token_ids": bool(args.return_tokens_as_token_ids),
        "tool_format": named_tools(args.tool_call_parser).name if args.tool_call_parser else None,
    }


def lora_modules(items: Sequence[str]) -> dict[str, tuple[str, bool]]:
    """Each name's path, and whether to pin it."""
    modules: dict[str, tuple[str, bool]] = {}
    for item in items:
        for entry in _entries(item):
            if isinstance(entry, dict) and "mix" in entry and "path" not in entry:
                entry["path"] = mix_spec(entry.pop("mix"))
            name, path = (
                entry.get(key) if isinstance(entry, dict) else None for key in ("name", "path")
            )
            if not (name and path and isinstance(name, str) and isinstance(path, str)):
                raise ConfigError(
                    f"--lora-modules has {item!r}; write NAME=PATH or "
                    f'{{"name": "NAME", "path": "PATH"}}.'
                )
            unknown = [
                key
                for key in entry.keys() - {"name", "path", "pinned", "base_model_name"}
                if entry[key]
            ]
            if unknown:
                raise ConfigError(
                    f"--lora-modules sets {', '.join(unknown)} for {name}, which is not supported."
                )
            if not isinstance(entry.get("pinned"), bool | None):
                raise ConfigError(
                    f"--lora-modules has pinned={entry['pinned']!r} for {name}; write true or "
                    "false."
                )
            if modules.setdefault(name, (path, entry.get("pinned") is True))[0] != path:
                raise ConfigError(
                    f"--lora-modules gives {name} two paths, {modules[name][0]} and {path}; keep "
                    "one."
                )
    return modules


def _entries(item: str) -> list[Any]:
    if not item.lstrip().startswith(("{", "[")):
        name, _, path = item.partition("=")
        return [{"name": name, "path": path}]
    try:
        parsed = json.loads(item)
    except ValueError as error:
        raise ConfigError(
            f"--lora-modules has {item!r}, which is not valid JSON: {error}."
        ) from None
    return parsed if isinstance(parsed, list) else [parsed]
