"""Tokenizers: transformers chooses and builds them, and their Rust backend does the work."""

import functools
import json
import re
import tempfile
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

# AutoTokenizer imports torch, which takes seconds. For these (model type, declared class) pairs it
# picks that class.
DIRECT_CLASSES = frozenset(
    [
        ("bert", "BertTokenizer"),
        ("gemma", "GemmaTokenizer"),
        ("gemma2", "GemmaTokenizer"),
        ("gemma3", "GemmaTokenizer"),
        ("gemma3_text", "GemmaTokenizer"),
        ("gemma4", "GemmaTokenizer"),
        ("gemma4_unified", "GemmaTokenizer"),
        ("gpt2", "GPT2Tokenizer"),
        ("idefics3", "GPT2Tokenizer"),
        ("llama", "GPT2Tokenizer"),
        ("llama", "PreTrainedTokenizerFast"),
        ("llama", "TokenizersBackend"),
        ("mistral3", "TokenizersBackend"),
        ("qwen2", "Qwen2Tokenizer"),
        ("qwen2_5_vl", "Qwen2Tokenizer"),
        ("qwen2_vl", "Qwen2Tokenizer"),
        ("qwen3", "Qwen2Tokenizer"),
        ("qwen3_vl", "Qwen2Tokenizer"),
        ("qwen3_vl", "TokenizersBackend"),
        ("qwen3_vl_moe", "Qwen2Tokenizer"),
        ("roberta", "RobertaTokenizer"),
        ("xlm-roberta", "XLMRobertaTokenizer"),
    ]
)


def open_tokenizer(folder: Path, trust_remote_code: bool = False) -> Any:
    """What `AutoTokenizer.from_pretrained(folder)` gives without mistral-common, with padding and
    truncation off.
    """
    import transformers

    def read(name: str) -> Any:
        return json.loads((folder / name).read_bytes()) if (folder / name).exists() else {}

    model = read("config.json")
    settings = read("tokenizer_config.json")
    declared = settings.get("tokenizer_class")
    direct = (model.get("model_type"), declared) in DIRECT_CLASSES and "auto_map" not in settings
    loader = getattr(transformers, declared if direct else "AutoTokenizer")
    if (folder / "tekken.json").exists() and not (folder / "tokenizer.json").exists():
        # The class that a folder names would rebuild it as SentencePiece.
        loader = transformers.TokenizersBackend
    elif (
        not direct
        and "auto_map" not in settings
        and _is_mistrals(model.get("model_type"), declared)
    ):
        loader = transformers.TokenizersBackend
    hf = loader.from_pretrained(folder, trust_remote_code=trust_remote_code, local_files_only=True)
    if not hasattr(hf, "backend_tokenizer"):
        raise ValueError(
            f"{type(hf).__name__} is written in Python; save one with a tokenizer.json"
        )
    hf.backend_tokenizer.no_padding()
    hf.backend_tokenizer.no_truncation()
    return hf


def _is_mistrals(model_type: str | None, declared: str | None) -> bool:
    """Whether AutoTokenizer may choose mistral-common, which has no Rust backend or template."""
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES

    return "MistralCommonBackend" in (declared, TOKENIZER_MAPPING_NAMES.get(model_type or ""))


class Frame(NamedTuple):
    """The special tokens that a tokenizer puts around one text or two."""

    before: list[int]
    between: list[int]
    after: list[int]
    second_segment: int | None = None
    """Where token type 1 starts when the first text is empty."""

    @property
    def size(self) -> int:
        return len(self.before) + len(self.between) + len(self.after)


class Vocabulary:
    """One backend, and what is derived from it.

    Tokenizers that differ only in settings share one.
    """

    def __init__(self, backend: Any) -> None:
        self.backend = backend
        added = backend.get_added_tokens_decoder()
        self.added_tokens = {index: token.content for index, token in added.items()}
        self.special_ids = frozenset(index for index, token in added.items() if token.special)
        self.decodes_alone = type(backend.decoder).__name__ == "ByteLevel"
        """Whether the text of whole characters is the same after any other tokens."""
        spell = functools.partial(_token_bytes, backend, self.added_tokens, self.decodes_alone)
        self.token_bytes = functools.lru_cache(2**16)(spell)
        self._saved: tempfile.TemporaryDirectory[str] | None = None
        self._saving = threading.Lock()

    def lower(self, text: str) -> str:
        """Special tokens keep their case, as they do under a normalizer."""
        parts = self._capitalized.split(text)
        return "".join(part if index % 2 else part.lower() for index, part in enumerate(parts))

    @functools.cached_property
    def _capitalized(self) -> re.Pattern[str]:
        special = [self.added_tokens[index] for index in self.special_ids]
        tokens = [token for token in special if token != token.lower()]
        return re.compile(
            f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True))) or '(?!)'})"
        )

    @property
    def is_saved(self) -> bool:
        return self._saved is not None

    def folder(self) -> str:
        """A private copy for the engine's grammar matchers, since an adapter's own folder may
        change.
        """
        with self._saving:
            if self._saved is None or not Path(self._saved.name, "tokenizer.json").exists():
                saved = tempfile.TemporaryDirectory(prefix="manylora-tokenizer-")
                self.backend.save(str(Path(saved.name, "tokenizer.json")), pretty=False)
                self._saved = saved
            return self._saved.name


class Tokenizer:
    def __init__(self, hf: Any, vocabulary: Vocabulary, templates: dict[str, str]) -> None:
        self.hf = hf
        self.vocabulary = vocabulary
        self.templates = templates
        """Chat templates by name; most tokenizers have only "default"."""

    @property
    def chat_template(self) -> str | None:
        return self.templates.get("default")

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Ids without special tokens around them. Other threads run meanwhile."""
        return [
            encoding.ids
            for encoding in self.vocabulary.backend.encode_batch_fast(
                texts, add_special_tokens=False
            )
        ]

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return self.vocabulary.backend.decode(token_ids, skip_special_tokens)

    def token_bytes(self, token_id: int) -> bytes:
        """What the token adds in the middle of a text, which may be part of a character."""
        return self.vocabulary.token_bytes(token_id)

    def token_text(self, token_id: int) -> str:
        return self.vocabulary.token_bytes(token_id).decode(errors="replace")

    @functools.cached_property
    def single_frame(self) -> Frame:
        (before, after), _ = self._probe(1)
        return Frame(before, [], after)

    @functools.cached_property
    def pair_frame(self) -> Frame:
        (before, between, after), types = self._probe(2)
        has_types = 1 in types and "token_type_ids" in self.hf.model_input_names
        return Frame(before, between, after, types.index(1) - 1 if has_types else None)

    def _probe(self, count: int) -> tuple[list[list[int]], list[int]]:
        """Frame one-token texts, and return the special tokens around them and the token types."""
        backend = self.vocabulary.backend
        texts = [
            backend.encode(backend.id_to_token(0) + " a", add_special_tokens=False)
            for _ in range(count)
        ]
        for text in texts:
            text.truncate(1)
        framed = backend.post_process(*texts)
        runs: list[list[int]] = [[]]
        for token_id, special in zip(framed.ids, framed.special_tokens_mask, strict=True):
            if special:
                runs[-1].append(token_id)
            else:
                runs.append([])
        return runs, framed.type_ids


@functools.cache
def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE spells printable bytes as themselves, and the others as the characters from
    U+0100 on.
    """
    printable = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    others = sorted(set(range(256)) - printable)
    return {chr(byte): byte for byte in printable} | {
        chr(256 + index): byte for index, byte in enumerate(others)
    }


def _token_bytes(
    backend: Any, added_tokens: dict[int, str], decodes_alone: bool, token_id: int
) -> bytes:
    if token_id in added_tokens:
        return added_tokens[token_id].encode()
    alone = backend.decode([token_id], False)
    if "\ufffd" in alone:
        piece = backend.id_to_token(token_id)
        byte = re.fullmatch(r"<0x([0-9A-Fa-f]{2})>", piece)
        if byte:
            return bytes.fromhex(byte[1])
        if all(character in _byte_alphabet() for character in piece):
            return bytes(_byte_alphabet()[character] for character in piece)
    if decodes_alone:
        return alone.encode()
    # Decoders drop the space at the start of a text, so read the token's second occurrence.
    return backend.decode([token_id, token_id], False)[len(alone) :].encode()
