"""At its budget the reasoning is closed, and the answer follows."""

from dataclasses import replace

import numpy as np
import pytest

from manylora import LLM, RequestError, SamplingParams
from manylora.chat.replies import formats
from manylora.chat.replies.constraints import ReplyGrammar
from manylora.chat.replies.parser import ReplyFormat
from manylora.config.engine import Speculation
from manylora.frontend.params import StructuredOutputsParams
from manylora.protocol import Grammar, ThinkingBudget
from manylora.text.matchers import Matchers, fill_masks
from manylora.text.profile import TextProfiles
from tests.support.chat_formats import marker_tokenizer
from tests.support.engine import Driver, random_prompt
from tests.support.tiny import save_llama

END = 2
TO_ANSWER = "<|end|><|start|>assistant<|channel|>final<|message|>"
IN_TEXT = formats.ReasoningFormat("<hm>", "</hm>")
"""Markers that are several ordinary tokens."""


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    tokenizer = marker_tokenizer()
    folder = save_llama(tmp_path_factory.mktemp("base"), vocab_size=len(tokenizer))
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def tokenizer(base):
    return TextProfiles(base, base).base.tokenizer


@pytest.fixture(scope="module")
def llm(base):
    with LLM(str(base), device="cpu", kv_cache_memory_bytes=2**22) as llm:
        yield llm


def limited(tokenizer, reasoning, tokens, opened=True, answer=None):
    """A budget, with a grammar for the answer if that is given."""
    closing = reasoning.close + reasoning.next_part_opens
    first, again = tokenizer.encode([closing, closing + reasoning.answer_opens])
    budget = ThinkingBudget(
        tokens=tokens,
        open=reasoning.open,
        close=reasoning.close,
        answer_opens=reasoning.answer_opens,
        opened=opened,
        closing=tuple(first),
        closing_again=tuple(again),
    )
    source = ""
    if answer:
        writer = ReplyGrammar(tokenizer.vocabulary, ReplyFormat(reasoning=reasoning, opened=opened))
        source = writer.write(answer=answer, calls=False, forced=False, strict=(), reasons=True)
    return Grammar(source, tokenizer.vocabulary.folder(), budget)


def follow(tokenizer, grammar, wish):
    """The text of a model that writes what it wishes, wherever it has a choice."""
    matcher = Matchers().start(grammar, len(tokenizer.hf), frozenset([END]))
    [wished] = tokenizer.encode([wish])
    written = []
    while True:
        fill_masks([matcher], mask := np.zeros((1, matcher.words), np.int32))
        allowed = np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()
        if len(allowed) == 1 and allowed != [END]:
            assert matcher.needs_mask and (grammar.source or not matcher.num_free_tokens)
            [token] = allowed
        elif wished:
            token = wished.pop(0)
        else:
            return tokenizer.decode(written)
        matcher.accept(token)
        written.append(token)


@pytest.mark.parametrize(
    ("reasoning", "opened", "wish", "expected"),
    [
        (formats.THINK, True, "abcdef", "abc</think>def"),
        (formats.THINK, True, "ab</think>cdef", None),
        (formats.THINK, True, "abécd", "abé</think>cd"),
        (formats.THINK, False, "\n<think>abcde", "\n<think>abc</think>de"),
        (formats.THINK, False, "No thought.", None),
        (formats.THINK, False, "The tag <think> opens it.", None),
        (formats.GEMMA_THOUGHT, False, "<|channel>thoughtabcd", "<|channel>thoughtabc<channel|>d"),
        (formats.MISTRAL_THINK, False, "[THINK]abcd", "[THINK]abc[/THINK]d"),
        (IN_TEXT, False, "<hm>abcd", "<hm>abc</hm>d"),
        (formats.HARMONY, False, formats.HARMONY.answer_opens + "abcdef", None),
        (
            formats.HARMONY,
            False,
            f"{formats.HARMONY.open}abc{formats.HARMONY.open}d",
            f"{formats.HARMONY.open}abc<|end|><|start|>assistant{formats.HARMONY.open}{TO_ANSWER}d",
        ),
    ],
)
def test_only_reasoning_counts_and_its_marker_is_forced(
    tokenizer, reasoning, opened, wish, expected
):
    assert follow(tokenizer, limited(tokenizer, reasoning, 3, opened), wish) == (expected or wish)


def test_a_marker_that_the_model_spells_itself_ends_the_count(tokenizer):
    assert follow(tokenizer, limited(tokenizer, IN_TEXT, 8), "a</hm>bcdefg") == "a</hm>bcdefg"


@pytest.mark.parametrize("reasoning", [formats.THINK, formats.HARMONY, IN_TEXT])
def test_the_answer_then_follows_its_grammar(tokenizer, reasoning):
    grammar = limited(tokenizer, reasoning, 3, answer="/[xy]z/")
    closing = reasoning.close + reasoning.next_part_opens + reasoning.answer_opens
    assert follow(tokenizer, grammar, "abéx") == f"abé{closing}xz"


@pytest.mark.parametrize(
    "settings",
    [
        {"device": "cpu"},
        pytest.param({"device": "cuda", "dtype": "float32"}, marks=pytest.mark.gpu),
    ],
    ids=lambda settings: settings["device"],
)
def test_the_budget_is_exact_with_overlap_preemption_and_guesses(base, tokenizer, settings):
    [letters] = tokenizer.encode(["abcdefgh"])
    prose = {"logit_bias": dict.fromkeys(letters, 50.0)}
    budgets = [0, 1, 7, 20, 33]
    prompts = [random_prompt(20, seed) for seed in budgets]
    grammars = [limited(tokenizer, IN_TEXT, tokens) for tokens in budgets]
    work = [(ids, None, {"grammar": each}) for ids, each in zip(prompts, grammars, strict=True)]
    sizes = {"kv_cache_memory_bytes": 2**17, "max_model_len": 128, "max_num_seqs": 32}
    with Driver(base, speculation=Speculation("suffix", 8, 2, 24), **sizes, **settings) as driver:
        free = driver.generate([(ids, None) for ids in prompts], max_tokens=60, **prose)
        together = driver.generate(work, max_tokens=60, **prose)
        assert driver.stats.preemptions
        accepted = driver.stats.accepted
        alone = [driver.generate([each], max_tokens=60, **prose)[0] for each in work]
        assert driver.stats.accepted > accepted + 60
    [closing] = tokenizer.encode([IN_TEXT.close])
    for budget, unlimited, answer, again in zip(budgets, free, together, alone, strict=True):
        assert answer.tokens[: budget + len(closing)] == unlimited.tokens[:budget] + closing
        assert set(answer.tokens[budget + len(closing) :]) <= set(letters)
        assert again.tokens == answer.tokens


def rambling(tokenizer, **settings):
    [letters] = tokenizer.encode(["ab"])
    bias = dict.fromkeys(letters, 100)
    return SamplingParams(max_tokens=40, logit_bias=bias, skip_special_tokens=False, **settings)


def test_each_choice_of_each_prompt_has_its_own_budget(llm, tokenizer):
    prompts = ["<s>a<think>\n", "<s>a<think>\nWell,", "<s>uSay <think></s><s>a", "<think></think>"]
    outputs = llm.generate(prompts, rambling(tokenizer, thinking_token_budget=5, n=3))
    places = [[choice.text.find("</think>") for choice in output.outputs] for output in outputs]
    assert places == [[5] * 3, [5] * 3, [-1] * 3, [-1] * 3]
    [unlimited] = llm.generate(prompts[0], rambling(tokenizer, thinking_token_budget=-1))
    assert "</think>" not in unlimited.outputs[0].text


def test_harmony_goes_on_to_its_answer_unless_it_may_call_a_tool(llm, tokenizer):
    reply = ReplyFormat(reasoning=formats.HARMONY, opened=True)
    params = rambling(tokenizer, thinking_token_budget=2, reply_format=reply)
    with_tools = replace(params, reply_format=replace(reply, calls=formats.GPT_OSS))
    plain, calling = (
        each.outputs[0].text for each in llm.generate(["x", "x"], [params, with_tools])
    )
    assert plain[2:].startswith(TO_ANSWER)
    assert calling[2:].rstrip("ab") == "<|end|><|start|>assistant"


def test_a_constraint_starts_after_the_budget(llm, tokenizer):
    reply = ReplyFormat(opened=True)
    source = limited(tokenizer, formats.THINK, 0, answer='"yes"').source
    params = rambling(tokenizer, thinking_token_budget=4, reply_format=reply)
    params.structured_outputs = StructuredOutputsParams(grammar=source)
    [output] = llm.generate("x", params)
    thought, answer = output.outputs[0].text.split("</think>")
    assert (len(thought), answer.strip()) == (4, "yes")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"thinking_token_budget": -2}, "thinking_token_budget is -2"),
        ({"thinking_token_budget": 1.5}, "use a whole number"),
        ({"allowed_token_ids": [5]}, "which allowed_token_ids rules out"),
        ({"bad_words": ["</think>"]}, "which bad_words rules out"),
    ],
)
def test_a_budget_that_cannot_be_kept_is_refused(llm, settings, message):
    with pytest.raises(RequestError, match=message):
        llm.generate("<think>", SamplingParams(**{"thinking_token_budget": 1} | settings))
