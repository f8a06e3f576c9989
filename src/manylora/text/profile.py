"""How the base model and each adapter treat text: tokenizer, template, stop tokens, defaults."""

import hashlib
import json
import tempfile
import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from manylora.errors import AdapterError, ConfigError
from manylora.images.profile import ImageProfile
from manylora.sources.layout import TOKENIZER_FILES, TRANSFORMER_CONFIGS, VOCABULARY_FILES
from manylora.text.generation_config import APPLIED, REFUSED, GenerationSettings, read_generation
from manylora.text.sentences import Sentences, read_sentences
from manylora.text.tokenizer import Tokenizer, Vocabulary, open_tokenizer

_SETTINGS_FILES = (
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "tokenizer_config.json",
    "generation_config.json",
    "modules.json",
    "config_sentence_transformers.json",
    *TRANSFORMER_CONFIGS,
)
_VOCABULARY_PARTS = VOCABULARY_FILES | {"merges.txt"}

Files = Mapping[str, bytes]


@dataclass(frozen=True, kw_only=True)
class TextProfile:
    tokenizer: Tokenizer | None
    own_templates: bool = False
    """Whether the templates came with an adapter, so they run in the sandbox."""
    eos_token_ids: frozenset[int] = frozenset()
    """The tokens that end generation, beside those of the base model's config."""
    generation: GenerationSettings = field(default_factory=GenerationSettings)
    max_tokens_limit: int | None = None
    """`max_new_tokens` from the engine's settings, which a request to the server cannot raise."""
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    max_length: int | None = None
    lower_case: bool = False
    sentences: Sentences = field(default_factory=Sentences)
    images: ImageProfile = field(default_factory=ImageProfile)

    @property
    def sampling_defaults(self) -> Mapping[str, Any]:
        return self.generation.sampling_defaults

    def is_equivalent(self, other: "TextProfile") -> bool:
        """Whether the two treat text alike, even if their tokenizers were loaded apart."""
        if _tokenizer_meaning(self.tokenizer) != _tokenizer_meaning(other.tokenizer):
            return False
        return replace(self, tokenizer=None) == replace(other, tokenizer=None)


def _tokenizer_meaning(tokenizer: Tokenizer | None) -> object:
    if tokenizer is None:
        return None
    return tokenizer.vocabulary, tokenizer.templates, tokenizer.hf.special_tokens_map


class TextProfiles:
    """Reads the base's profile, and derives adapters' from it.

    Equal tokenizers are loaded and kept once.
    """

    def __init__(
        self,
        model: Path,
        tokenizer: Path | None,
        *,
        chat_template: str | None = None,
        generation_config: str = "auto",
        generation_overrides: Mapping[str, Any] | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        self._model = model
        self._tokenizer_folder = tokenizer
        self._uses_file_defaults = generation_config == "auto"
        self._loading = threading.Lock()
        self._by_files: weakref.WeakValueDictionary[bytes, Any] = weakref.WeakValueDictionary()
        self._vocabularies: weakref.WeakValueDictionary[bytes, Vocabulary] = (
            weakref.WeakValueDictionary()
        )
        self._overrides = generation_overrides or {}
        unknown = sorted(self._overrides.keys() - APPLIED - REFUSED.keys())
        if unknown:
            known = ", ".join(sorted(APPLIED))
            raise ConfigError(
                f"override_generation_config cannot set {unknown[0]}; it takes {known}."
            )
        try:
            self._base_generation = _chosen_generation(generation_config, model)
            self._templates = _templates(_read(tokenizer, _SETTINGS_FILES)) if tokenizer else {}
            base = TextProfile(
                tokenizer=self._open_base(tokenizer, chat_template, trust_remote_code)
            )
            self.base = self._with_settings(base, _read(model, _SETTINGS_FILES))
        except ConfigError:
            raise
        except Exception as error:  # tokenizers raises plain Exception
            raise ConfigError(
                f"Cannot read the tokenizer or text settings of {tokenizer or model}: {error}"
            ) from error

    def for_adapter(self, name: str, files: Files) -> TextProfile:
        """Make an adapter's profile from its files, which were checked against its digest."""
        try:
            return self._with_settings(self._with_tokenizer(files), files)
        except Exception as error:
            raise AdapterError(
                f"The tokenizer or text settings of adapter {name!r} cannot be read: {error}. "
                "Save them again with `tokenizer.save_pretrained`, or delete them to use the "
                "base model's."
            ) from error

    def _open_base(
        self, folder: Path | None, chat_template: str | None, trust_remote_code: bool
    ) -> Tokenizer | None:
        if folder is None:
            return None
        if not any((folder / name).exists() for name in VOCABULARY_FILES):
            raise ConfigError(
                f"{folder} has no tokenizer; name one with --tokenizer, or use "
                "--skip-tokenizer-init."
            )
        hf = open_tokenizer(folder, trust_remote_code)
        templates = {"default": chat_template} if chat_template else self._templates
        return Tokenizer(hf, Vocabulary(hf.backend_tokenizer), templates)

    def _with_tokenizer(self, files: Files) -> TextProfile:
        base = self.base.tokenizer
        if base is None:
            return self.base
        templates = _templates(files)
        own_templates = bool(templates) and templates not in (self._templates, base.templates)
        hf, vocabulary = self._share(
            base, {name: files[name] for name in files.keys() & TOKENIZER_FILES}
        )
        if hf is base.hf and not own_templates:
            return self.base
        tokenizer = Tokenizer(hf, vocabulary, templates if own_templates else base.templates)
        return replace(self.base, tokenizer=tokenizer, own_templates=own_templates)

    def _share(self, base: Tokenizer, own: Files) -> tuple[Any, Vocabulary]:
        """The tokenizer that an adapter's files describe."""
        if not own:
            return base.hf, base.vocabulary
        key = _fingerprint(own)
        hf = self._by_files.get(key)
        if hf is None:
            with self._loading:
                hf = self._by_files.get(key)  # another thread may have loaded it meanwhile
                if hf is None:
                    hf = self._open_own(base, own)
                    self._by_files[key] = hf
        return hf, getattr(hf, "manylora_vocabulary", base.vocabulary)

    def _open_own(self, base: Tokenizer, own: Files) -> Any:
        assert self._tokenizer_folder
        inherited = _read(self._tokenizer_folder, TOKENIZER_FILES)
        if own.items() <= inherited.items():
            return base.hf
        parts = {name: data for name, data in own.items() if name in _VOCABULARY_PARTS}
        # The base's tokenizer.json has the same vocabulary, converted.
        if parts.items() <= inherited.items():
            parts = {}
        else:
            keeps_settings = "tokenizer_config.json" not in own
            inherited = {
                name: data
                for name, data in inherited.items()
                if keeps_settings and "config" in name
            }
        hf = _open_files({**inherited, **own, **_read(self._model, ["config.json"])})
        _check_read(hf, parts)
        _apply_older_files(hf, own)
        if not self._vocabularies:
            self._vocabularies[_identity(base.hf)] = base.vocabulary
        vocabulary = self._vocabularies.setdefault(_identity(hf), Vocabulary(hf.backend_tokenizer))
        # Saving a tokenizer rewrites its files, so most differ from the base's only in settings:
        # keep one backend.
        hf._tokenizer = vocabulary.backend
        hf.manylora_vocabulary = vocabulary
        return hf

    def _with_settings(self, profile: TextProfile, files: Files) -> TextProfile:
        generation = _object(files, "generation_config.json")
        eos = generation.get("eos_token_id")
        eos = list(eos) if isinstance(eos, list) else [eos]
        if profile.tokenizer:
            eos.append(profile.tokenizer.hf.eos_token_id)
        if not all(token is None or (isinstance(token, int) and token >= 0) for token in eos):
            raise ValueError(
                "eos_token_id in generation_config.json must be a token id or a list of them"
            )
        eos_token_ids = profile.eos_token_ids.union(eos) - {None}
        configs = [self._base_generation]
        limit = self._overrides.get("max_new_tokens")
        if self._uses_file_defaults:
            configs.append(generation)
        elif limit is None:
            limit = self._base_generation.get("max_new_tokens")
        changed = replace(
            profile,
            eos_token_ids=eos_token_ids,
            generation=read_generation(configs, self._overrides, eos_token_ids),
            max_tokens_limit=limit,
            **(_sentence_settings(files) if "modules.json" in files else {}),
        )
        return profile if changed == profile else changed


def _read(folder: Path, patterns: Any) -> dict[str, bytes]:
    paths = [path for pattern in patterns for path in folder.glob(pattern)]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


def _object(files: Files, name: str) -> dict[str, Any]:
    try:
        value = json.loads(files.get(name, b"{}"))
    except ValueError as error:
        raise ValueError(f"{name} is not valid JSON ({error})") from None
    if not isinstance(value, dict):
        raise ValueError(f"{name} does not hold a JSON object")
    return value


def _fingerprint(files: Files) -> bytes:
    return b"".join(name.encode() + hashlib.sha256(files[name]).digest() for name in sorted(files))


def _identity(hf: Any) -> bytes:
    backend = hf.backend_tokenizer
    return hashlib.sha256(f"{backend.encode_special_tokens} {backend.to_str()}".encode()).digest()


def _open_files(files: Files) -> Any:
    """Open a tokenizer from bytes.

    Its settings may name neither code to run nor other files to read.
    """
    with tempfile.TemporaryDirectory(prefix="manylora-") as folder:
        for name, data in files.items():
            if name in ("tokenizer_config.json", "special_tokens_map.json"):
                settings = _object(files, name)
                kept = (
                    key
                    for key in settings
                    if key not in ("auto_map", "vocab", "merges") and "_file" not in key
                )
                data = json.dumps({key: settings[key] for key in kept}).encode()
            elif name.endswith((".json", ".txt")):
                data = data.decode("utf-8-sig").encode()
            Path(folder, name).write_bytes(data)
        try:
            return open_tokenizer(Path(folder))
        except Exception as error:  # the folder means nothing to the adapter's owner
            raise ValueError(str(error).replace(folder, ".")) from error


def _check_read(hf: Any, parts: Files) -> None:
    """Refuse vocabulary files that were not read.

    transformers passes over a file that the tokenizer's class does not know, and gives an
    empty vocabulary.
    """
    if not parts or "tokenizer.json" in parts:
        return
    known = {"tekken.json", "tokenizer.model", *hf.vocab_files_names.values()}
    unread = sorted(parts.keys() - known)
    if unread:
        raise ValueError(f"{type(hf).__name__} does not read {', '.join(unread)}")
    if parts.keys() == {"merges.txt"}:
        raise ValueError("merges.txt is there without its vocab.json")


def _apply_older_files(hf: Any, own: Files) -> None:
    """Apply added_tokens.json and special_tokens_map.json.

    transformers passes over them when the base's tokenizer_config.json lists its added tokens.
    """
    for token, token_id in sorted(
        _object(own, "added_tokens.json").items(), key=lambda item: item[1]
    ):
        if hf.backend_tokenizer.token_to_id(token) is None:
            hf.add_tokens([token])
        found = hf.backend_tokenizer.token_to_id(token)
        if found != token_id:
            raise ValueError(
                f"added_tokens.json gives {token!r} the id {token_id}, but the tokenizer gives "
                f"{found}"
            )
    if "tokenizer.json" not in own:  # transformers lets the base's tokenizer.json overrule these
        for name, value in _object(own, "tokenizer_config.json").items():
            if name in ("add_bos_token", "add_eos_token") and isinstance(value, bool):
                _frame_with(hf, name, value)
    if "tokenizer_config.json" not in own:
        for role, token in _object(own, "special_tokens_map.json").items():
            if role.endswith("_token") and token:
                hf.add_special_tokens(
                    {role: token["content"] if isinstance(token, dict) else token}
                )


def _frame_with(hf: Any, switch: str, wanted: bool) -> None:
    """Set `add_bos_token` or `add_eos_token`.

    Setting either rebuilds the frame from both, so the other is first read from the present frame.
    """
    ids = hf.backend_tokenizer.encode("").ids
    now = {
        "add_bos_token": ids[:1] == [hf.bos_token_id],
        "add_eos_token": ids[-1:] == [hf.eos_token_id],
    }
    if ids == [hf.bos_token_id]:
        now["add_eos_token"] = False
    if now[switch] != wanted:
        for name, value in (now | {switch: wanted}).items():
            setattr(hf, name, value)


def _templates(files: Files) -> dict[str, str]:
    found = _object(files, "chat_template.json") or _object(files, "tokenizer_config.json")
    listed = found.get("chat_template") or {}
    if isinstance(listed, list):
        listed = {entry["name"]: entry["template"] for entry in listed}
    templates: dict[str, Any] = {}
    for name, data in files.items():
        if name.endswith(".jinja"):
            key = "default" if name == "chat_template.jinja" else Path(name).stem
            templates[key] = data.decode("utf-8-sig")
    if not templates:
        templates = listed if isinstance(listed, dict) else {"default": listed}
    if not all(isinstance(template, str) for template in templates.values()):
        raise ValueError("chat_template must be text")
    return {
        name: template.replace("\r\n", "\n")
        for name, template in templates.items()
        if template.strip()
    }


def _chosen_generation(choice: str, model: Path) -> dict[str, Any]:
    """The generation config that --generation-config names."""
    if choice == "vllm":
        return {}
    files = _read(model if choice == "auto" else Path(choice), ["generation_config.json"])
    if not files and choice != "auto":
        raise ConfigError(
            f"generation_config is {choice!r}; use auto, vllm or a folder with a "
            "generation_config.json."
        )
    return _object(files, "generation_config.json")


def _sentence_settings(files: Files) -> dict[str, Any]:
    module = next(filter(None, (_object(files, name) for name in TRANSFORMER_CONFIGS)), {})
    model = _object(files, "config_sentence_transformers.json")
    tokenizer = _object(files, "tokenizer_config.json")
    return read_sentences(model, module, tokenizer)
