"""A made-up tokenizer for a built-in shape, so that detokenizing and grammars have work to do."""

import json
import random
import string
from collections.abc import Iterator
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL_TOKENS = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
_JSON_PIECES = (
    '{"',
    '":',
    '":"',
    '",',
    '","',
    '"}',
    ' "',
    '": "',
    '", "',
    "},",
    "],",
    "true",
    "false",
    "null",
)


def write_tokenizer(
    folder: Path, vocab_size: int, model_type: str, more_special: tuple[str, ...] = ()
) -> None:
    """Byte-level, like most. It has no merges, since prompts are sent as ids."""
    spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    special = [*SPECIAL_TOKENS, *more_special]
    vocab = {token: index for index, token in enumerate([*special, *sorted(spelling.alphabet())])}
    pieces = _pieces(random.Random(0))
    while len(vocab) < vocab_size:
        [(token, _)] = spelling.pre_tokenize_str(next(pieces))
        vocab.setdefault(token, len(vocab))
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = spelling
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = dict(zip(("unk_token", "bos_token", "eos_token"), SPECIAL_TOKENS, strict=True))
    settings["tokenizer_class"] = (
        "Qwen2Tokenizer" if model_type.startswith("qwen") else "GPT2Tokenizer"
    )
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def _pieces(draw: random.Random) -> Iterator[str]:
    """Mostly words. A grammar's cost lies in the few pieces that can end a JSON string or are not
    allowed in one.
    """
    yield from _JSON_PIECES
    for length in range(2, 17):
        yield from (" " * length, "\n" + " " * length)
    while True:
        kind = draw.random()
        if kind < 0.025:
            yield "".join(draw.choices(string.punctuation, k=draw.randint(1, 4))) + draw.choice(
                ("", "", "", "\n")
            )
        elif kind < 0.1:
            yield "".join(chr(draw.randrange(0x4E00, 0x5A00)) for _ in range(draw.randint(1, 2)))
        else:
            yield draw.choice(("", " ")) + "".join(
                draw.choices(string.ascii_lowercase, k=draw.randint(2, 9))
            )
