"""`manylora eval`: lm-eval's `run` command with the manylora backend, for one model or a table of
adapters.
"""

import argparse
import importlib.util
import logging
from collections.abc import Sequence

from manylora.cli.serve import lora_modules
from manylora.errors import ConfigError


def main(argv: Sequence[str]) -> int:
    if importlib.util.find_spec("lm_eval") is None:
        raise ConfigError("This command runs lm-eval. In the clone, run: pip install '.[eval]'")
    args = _parser().parse_args(argv)
    base = vars(args).pop("base")
    adapters = lora_modules(vars(args).pop("lora_modules") or ())
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%m-%d %H:%M:%S")
    logging.getLogger("manylora").setLevel(logging.INFO)

    # Imported here so that --help and mistakes in the flags answer at once.
    from lm_eval.config.evaluate_config import EvaluatorConfig
    from lm_eval.utils import simple_parse_args_string

    from manylora.integrations import comparison

    try:
        from_file = EvaluatorConfig.load_yaml_config(args.config) if args.config else {}
        args.model = args.model or from_file.get("model") or "manylora"
        if not args.tasks and not from_file.get("tasks"):
            raise ConfigError("No task was given; add --tasks. `lm_eval ls tasks` lists them.")
        typed = args.model_args or {}
        stored = from_file.get("model_args") or {}
        if base and typed.setdefault("pretrained", base) != base:
            raise ConfigError(
                f"MODEL is {base}, but --model_args has pretrained={typed['pretrained']}. Give one."
            )
        # lm-eval would replace the file's arguments whole, and its adapter with them.
        args.model_args = (
            simple_parse_args_string(stored) if isinstance(stored, str) else stored
        ) | typed
        if adapters:
            paths = {name: path for name, (path, _) in adapters.items()}
            print(comparison.table(comparison.compare(EvaluatorConfig.from_cli(args), paths)))
        else:
            args.func(args)
    except (ValueError, FileNotFoundError) as error:  # how lm-eval refuses its flags and tasks
        raise ConfigError(str(error)) from None
    return 0


def _parser() -> argparse.ArgumentParser:
    from lm_eval._cli.run import Run

    commands = argparse.ArgumentParser().add_subparsers()
    Run.create(commands)
    parser = commands.choices["run"]
    parser.prog = "manylora eval"
    parser.epilog = None
    parser.usage = (
        "manylora eval MODEL --tasks TASK ... [--lora-modules NAME=PATH ...] [lm-eval's flags]"
    )
    parser.description = (
        "Score a base model and its adapters with lm-eval. --model is manylora unless given."
    )
    parser.add_argument(
        "base", nargs="?", metavar="MODEL", help="short for --model_args pretrained=MODEL"
    )
    parser.add_argument(
        "--lora-modules",
        "--lora_modules",
        nargs="+",
        action="extend",
        metavar="NAME=PATH",
        help="adapters to score beside the base, in one table",
    )
    return parser
