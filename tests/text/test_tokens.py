"""Encoding and decoding, against transformers."""

import json
import random

import pytest
from transformers import AutoTokenizer

from manylora.errors import RequestError
from manylora.text.detokenizer import Detokenizer, StopScanner
from manylora.text.prompts import PromptEncoder, TokenizeOptions
from manylora.text.tokenizer import DIRECT_CLASSES, open_tokenizer
from tests.support.tiny import byte_tokenizer

KINDS = ["byte-level", "wordpiece", "roberta", "byte-fallback"]
WORDS = ["a", " b", " ab", "c", " naïve", "日本語", " 😀", "\n", "  ", ".", " unbelievable"]


def sentence(rng, most=12):
    return "".join(rng.choices(WORDS, k=rng.randint(1, most)))


def encoder(profile, generates=False, **options):
    return PromptEncoder(profile, TokenizeOptions(**options), 64, generates)


@pytest.mark.parametrize(("model_type", "declared"), sorted(DIRECT_CLASSES))
def test_the_shortcut_picks_the_class_that_auto_tokenizer_does(
    tmp_path, model_type, declared, monkeypatch
):
    from transformers import PreTrainedTokenizerBase

    byte_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": declared}))
    picked, stand_in = [], byte_tokenizer()
    record = classmethod(lambda cls, *_, **__: picked.append(cls) or stand_in)
    monkeypatch.setattr(PreTrainedTokenizerBase, "from_pretrained", record)
    open_tokenizer(tmp_path)
    AutoTokenizer.from_pretrained(tmp_path)
    assert len(picked) == 2 and picked[0] is picked[1]


@pytest.mark.parametrize("kind", KINDS)
def test_texts_and_pairs_are_framed_and_cut_as_in_transformers(real, kind):
    folder, profile = real(kind)
    theirs, rng = AutoTokenizer.from_pretrained(folder), random.Random(0)
    for _ in range(150):
        first, second, keep, framed = (
            sentence(rng),
            sentence(rng),
            rng.randint(6, 40),
            rng.random() < 0.8,
        )
        options = {"truncate_prompt_tokens": keep, "add_special_tokens": framed}
        settings = {"truncation": True, "max_length": keep, "add_special_tokens": framed}
        for generates, theirs.truncation_side in [(True, "left"), (False, "right")]:
            [single] = encoder(profile, generates, **options).singles([first])
            assert single.token_ids == theirs(first, **settings).input_ids
        [pair], expected = (
            encoder(profile, **options).pairs([first], [second]),
            theirs(first, second, **settings),
        )
        assert pair.token_ids == expected.input_ids
        types = expected.get("token_type_ids", [])
        assert pair.second_segment == (types.index(1) if 1 in types else None)


def test_an_explicit_side_cuts_the_finished_tokens(real):
    _, profile = real("wordpiece")

    def cut(**options):
        [pair] = encoder(profile, **options).pairs(["a b"], ["c d"])
        return profile.tokenizer.decode(pair.token_ids), pair.second_segment

    assert cut(truncate_prompt_tokens=5, truncation_side="left") == ("b [SEP] c d [SEP]", 2)
    assert cut(truncate_prompt_tokens=3, truncation_side="right") == ("[CLS] a b", None)
    assert cut(max_tokens_per_query=1, max_tokens_per_doc=1) == ("[CLS] a [SEP] c [SEP]", 3)
    for keep in (0, -2, 3, 65):
        with pytest.raises(RequestError, match="truncate_prompt_tokens"):
            cut(truncate_prompt_tokens=keep)
    with pytest.raises(RequestError, match="characters"):
        encoder(profile).singles(["a " * 2**20])


@pytest.mark.parametrize("kind", KINDS)
def test_text_in_pieces_is_the_text_that_follows_the_prompt(real, kind):
    tokenizer, rng = real(kind)[1].tokenizer, random.Random(1)
    for _ in range(200):
        prompt, output = tokenizer.encode(["a" + sentence(rng), sentence(rng)])
        output = [*output, *tokenizer.hf.all_special_ids[:1], *tokenizer.encode([" b"])[0]]
        skip, step = rng.random() < 0.5, rng.choice([1, 1, 3, 1000])
        detokenizer, starts = Detokenizer(tokenizer, prompt, skip), range(0, len(output), step)
        pieces = [
            detokenizer.feed(output[start : start + step], start == starts[-1]) for start in starts
        ]
        assert tokenizer.decode(prompt, skip) + "".join(pieces) == tokenizer.decode(
            prompt + output, skip
        )


def test_broken_characters_are_neither_lost_nor_held_forever(real):
    tokenizer = real("byte-level")[1].tokenizer
    [[lead, *_]] = tokenizer.encode(["𓀀"])
    detokenizer = Detokenizer(tokenizer, [lead], False)
    assert detokenizer.feed([lead]) == ""
    assert detokenizer.feed([], final=True) == "\ufffd"
    assert "".join(detokenizer.feed([lead]) for _ in range(300)).count("\ufffd") > 200


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
def test_the_bytes_of_tokens_join_up_to_the_text(real, kind):
    tokenizer = real(kind)[1].tokenizer
    [token_ids] = tokenizer.encode([text := " ab 日本語 𓀀\n c"])
    assert b"".join(map(tokenizer.token_bytes, token_ids)) == text.encode()
    assert tokenizer.token_text(10**6) == ""


def test_no_part_of_a_stop_string_is_shown_however_the_text_arrives():
    rng = random.Random(2)
    for _ in range(2000):
        stops = ["".join(rng.choices("abc", k=rng.randint(2, 4))) for _ in range(2)]
        pieces = ["".join(rng.choices("abcd", k=rng.randint(0, 3))) for _ in range(8)]
        text, scanner, shown = "".join(pieces), StopScanner(stops, inclusive=False), ""
        for number, piece in enumerate(pieces, 1):
            shown += "" if scanner.found else scanner.feed(piece, final=number == 8)
        ends = sorted(
            (text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text
        )
        assert shown == (text[: ends[0][1]] if ends else text)
