"""vLLM's FlexibleArgumentParser: underscores for dashes, YAML files and dotted keys."""

import argparse
import json
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from manylora.config.suggestions import SuggestingParser
from manylora.errors import ConfigError


class _FileValue(NamedTuple):
    """A value in a --config file."""

    parsed: Any
    """As YAML reads it."""
    written: Any
    """The text that stands in the file, or a list of such texts."""


class FlexibleArgumentParser(SuggestingParser):
    """Also reads underscores as dashes, `--config FILE.yaml`, and `--json-flag.key VALUE`."""

    def parse_known_args(self, args: Iterable[str] | None = None, namespace: Any = None) -> Any:
        if args is None:
            args = sys.argv[1:]
        if namespace is None:
            namespace = argparse.Namespace()
        try:
            words = _merge_dotted_keys([_dashed(word) for word in args])
            if "--config" not in self._option_string_actions:
                words = self._load_config(words, namespace)
        except (ConfigError, argparse.ArgumentError) as error:
            self.error(str(error))
        return super().parse_known_args([self._spelling(word) for word in words], namespace)

    def _load_config(self, words: list[str], defaults: argparse.Namespace) -> list[str]:
        """Set the files' settings as defaults, unless they are also typed.

        Returns the words left to parse.
        """
        typed: list[str] = []
        settings: dict[str, list[_FileValue]] = {}
        while words:
            word = words.pop(0)
            if word.partition("=")[0] == "--config":
                settings |= _read_config(_take_value(word, words))
            else:
                typed.append(word)
        typed_actions = [self._action(word) for word in typed]
        typed_names = {action.dest for action in typed_actions if action}

        unknown = []  # dotted keys, a subcommand's flags, or mistakes
        for flag, values in settings.items():
            action = self._action(flag)
            for value in values:
                if action is None:
                    unknown.append(_as_word(flag, value))
                elif action.dest not in typed_names:
                    self._set_default(action, defaults, self._spelling(flag), value)
        return typed + _merge_dotted_keys(unknown)

    def _set_default(
        self, action: argparse.Action, defaults: argparse.Namespace, flag: str, value: _FileValue
    ) -> None:
        action.required = False
        if action.nargs == 0:
            self._set_switch(defaults, flag, value.parsed)
            return
        texts = _texts(value, is_text=action.type in (None, str))
        if len(texts) > 1 and action.nargs in (None, "?"):
            raise ConfigError(f"{flag} takes one value, but --config gives it {len(texts)}.")
        action(self, defaults, self._get_values(action, texts), flag)

    def _set_switch(self, defaults: argparse.Namespace, flag: str, is_on: Any) -> None:
        if not isinstance(is_on, bool):
            raise ConfigError(f"{flag} is {is_on!r} in --config; write true or false.")
        if not is_on:
            flag = f"--no-{flag[2:]}"
        action = self._action(flag)
        if action:
            action(self, defaults, [], flag)

    def _action(self, word: str) -> argparse.Action | None:
        flag = self._spelling(word).partition("=")[0]
        return self._option_string_actions.get(flag)

    def _spelling(self, word: str) -> str:
        """Spell a flag as it was declared, which a caller may have done with underscores."""
        flag, equals, value = word.partition("=")
        if flag.startswith("--") and flag not in self._option_string_actions:
            for declared in self._option_string_actions:
                if _dashed(declared) == flag:
                    return declared + equals + value
        return word


def _dashed(word: str) -> str:
    return re.sub(r"^--[\w-]+", lambda flag: flag[0].replace("_", "-"), word)


def _take_value(word: str, rest: list[str]) -> str:
    """The value after the word's equals sign, or else the next word, which leaves `rest`."""
    flag, equals, value = word.partition("=")
    if equals:
        return value
    if not rest:
        raise ConfigError(f"{flag} needs a value.")
    return rest.pop(0)


def _read_config(path: str) -> dict[str, list[_FileValue]]:
    """Each flag's values in a YAML file. A repeated key counts as a repeated flag."""
    import yaml

    class Loader(yaml.SafeLoader):
        """Also reads 1e-5 as a number, as JSON does."""

    exponent = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$")
    Loader.add_implicit_resolver("tag:yaml.org,2002:float", exponent, None)

    settings: dict[str, list[_FileValue]] = {}
    try:
        loader = Loader(Path(path).read_bytes())
        root = loader.get_single_node()
        if root is None:
            return settings
        if not isinstance(root, yaml.MappingNode):
            raise ConfigError(
                f"--config {path} must map flag names to values, such as `port: 8000`."
            )
        for key, node in root.value:
            flag = _dashed("--" + str(key.value).removeprefix("--"))
            parsed = loader.construct_object(node, deep=True)
            values = settings.setdefault(flag, [])
            if parsed in (None, []):
                if flag == "--api-key":  # as a template leaves it when its variable is unset
                    raise ConfigError(
                        f"--config {path} has an empty api-key. Give a key, or remove it to serve "
                        "everyone."
                    )
            elif isinstance(parsed, list):
                values.append(_FileValue(parsed, [item.value for item in node.value]))
            else:
                values.append(_FileValue(parsed, node.value))
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise ConfigError(f"cannot read --config {path}: {error}") from None
    return settings


def _as_word(flag: str, value: _FileValue) -> str:
    if value.parsed is True:
        return flag
    return f"{flag}={_texts(value, is_text=False)[0]}"


def _texts(value: _FileValue, is_text: bool) -> list[str]:
    """The words that would follow the flag on a command line."""
    parsed, written = value
    if isinstance(parsed, list) and not any(isinstance(item, list) for item in parsed):
        items = [_FileValue(*item) for item in zip(parsed, written, strict=True)]
        return [_texts(item, is_text)[0] for item in items]
    if is_text and isinstance(written, str):
        # YAML would make 83 of the key 0123, 1.1 of the name 1.10, and False of the name no.
        return [written]
    if isinstance(parsed, dict | list):
        return [json.dumps(parsed, default=str)]
    return [str(parsed)]


def _merge_dotted_keys(words: list[str]) -> list[str]:
    """Replace `--flag.a 1 --flag.b.c 2` with `--flag={"a": 1, "b": {"c": 2}}`."""
    plain: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    while words:
        word = words.pop(0)
        flag, *keys = word.partition("=")[0].split(".")
        if keys and re.fullmatch(r"--.+|-[a-z]{2}", flag):
            _set_nested(objects.setdefault(flag, {}), keys, _take_value(word, words), word)
        else:
            plain.append(word)
    return plain + [f"{flag}={json.dumps(value)}" for flag, value in objects.items()]


def _set_nested(parent: dict[str, Any], keys: list[str], text: str, word: str) -> None:
    *path, last = keys
    for key in path:
        parent = parent.setdefault(key, {})
        if not isinstance(parent, dict):
            raise ConfigError(f"{word} sets a key inside {key}, which already has a value.")
    if last.endswith("+"):
        items = parent.setdefault(last[:-1], [])
        if not isinstance(items, list):
            raise ConfigError(f"{word} adds to {last[:-1]}, which is not a list.")
        items += text.split(",")
        return
    try:
        parent[last] = json.loads(text)
    except ValueError:
        parent[last] = text
