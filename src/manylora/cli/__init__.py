"""The `manylora` command. Each subcommand is a module with `main(argv) -> int`, imported only when
it runs.
"""

import argparse
import importlib
import sys
from collections.abc import Sequence

from manylora.errors import ManyloraError
from manylora.version import __version__

_COMMANDS = {
    "serve": "serve a base model and its adapters over an OpenAI-compatible API",
    "adapters": "push, list, alias and roll back the adapters of a running server",
    "run-batch": "answer a file of requests in OpenAI's batch format",
    "check": "verify that an adapter applies and agrees with PEFT",
    "pull": "fetch models and adapters into the local cache",
    "route": "send each request to a replica that holds its adapter",
    "bench": "measure speed, offline or against a server",
    "eval": "score the base and adapters with lm-eval",
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="manylora",
        description="One base model, thousands of LoRA adapters.",
        epilog="commands:\n"
        + "\n".join(f"  {name:11}{summary}" for name, summary in _COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=__version__)
    parser.add_argument(
        "command", choices=_COMMANDS, metavar="COMMAND", help="see `manylora COMMAND --help`"
    )
    arguments = list(sys.argv[1:] if argv is None else argv)
    command = parser.parse_args(arguments[:1]).command
    try:
        return importlib.import_module(f"manylora.cli.{command.replace('-', '_')}").main(
            arguments[1:]
        )
    except ManyloraError as error:
        print(f"manylora {command}: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
