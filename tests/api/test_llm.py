"""`LLM` through the real engine, against transformers and PEFT."""

import asyncio
import gc
import json
import re
import shutil
import signal
import threading
import time

import numpy as np
import pytest
import torch

from manylora import (
    LLM,
    AdapterError,
    EngineDeadError,
    LoRARequest,
    NotFoundError,
    RequestError,
    SamplingParams,
    StructuredOutputsParams,
)
from manylora.sources import identify
from tests.support.tiny import (
    byte_tokenizer,
    largest_gap,
    mean_gap,
    reference_logprobs,
    reference_model,
    save_adapter,
)

PROMPT = "The quick brown fox"
EOS = 2
TOKENIZER = byte_tokenizer()
IDS = TOKENIZER.encode(PROMPT)
LETTERS = TOKENIZER.encode("abcdefgh")


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with LLM(tiny_llama, device="cpu", max_model_len=256, enable_lora=True, max_lora_rank=8) as llm:
        yield llm


@pytest.fixture(scope="module")
def loras(tiny_adapters):
    return [
        LoRARequest(name, index, path)
        for index, (name, path) in enumerate(tiny_adapters.items(), 1)
    ]


@pytest.fixture(scope="module")
def reference(tiny_llama, tiny_adapters):
    return reference_model(tiny_llama, tiny_adapters["a"])


@pytest.fixture(scope="module")
def generate(llm, loras):
    """The choices for PROMPT under adapter "a"; greedy unless told otherwise."""

    def generate(**settings):
        params = SamplingParams(**{"temperature": 0} | settings)
        return llm.generate(PROMPT, params, lora_request=loras[0], use_tqdm=False)[0].outputs

    return generate


def expected(model, **settings):
    settings = {"max_new_tokens": 16, "do_sample": False} | settings
    return model.generate(input_ids=torch.tensor([IDS]), **settings)[0, len(IDS) :].tolist()


@torch.no_grad()
def next_logits(model, token_ids):
    return model(input_ids=torch.tensor([token_ids])).logits[0, -1]


def test_each_prompt_gets_its_own_adapter_and_says_so(llm, loras, tiny_llama):
    requests = [*loras, None, loras[0]]
    params = SamplingParams(temperature=0, max_tokens=8, prompt_logprobs=0)
    outputs = llm.generate([PROMPT] * 5, params, lora_request=requests, use_tqdm=False)
    base = reference_logprobs(reference_model(tiny_llama), IDS)
    for index, (output, request) in enumerate(zip(outputs, requests, strict=True)):
        model = reference_model(tiny_llama, request and request.path)
        ours = [
            found[token].logprob
            for token, found in zip(IDS[1:], output.prompt_logprobs[1:], strict=True)
        ]
        assert largest_gap(ours, reference_logprobs(model, IDS)) < 1e-4
        assert request is None or mean_gap(ours, base) > 0.05
        assert output.outputs[0].token_ids == expected(model, max_new_tokens=8)
        assert output.outputs[0].text == TOKENIZER.decode(
            output.outputs[0].token_ids, skip_special_tokens=True
        )
        assert (output.index, output.prompt, output.lora_request) == (index, PROMPT, request)
        assert output.adapter_name == (request and request.name)
        assert output.adapter_digest == (request and identify("", request.path).digest)


def test_every_form_of_prompt_means_the_same(llm):
    params = SamplingParams(temperature=0, max_tokens=4)
    forms = [
        PROMPT,
        IDS,
        np.array(IDS),
        torch.tensor(IDS),
        {"prompt": PROMPT},
        {"prompt_token_ids": tuple(IDS)},
    ]
    outputs = llm.generate(forms, params) + [
        llm.generate(form, params, use_tqdm=False)[0] for form in forms
    ]
    outputs += llm.generate(prompt_token_ids=[IDS], sampling_params=params)
    assert [output.prompt_token_ids for output in outputs] == [IDS] * 13
    assert len({output.outputs[0].text for output in outputs}) == 1
    assert len({output.request_id for output in outputs}) == 13
    assert llm.generate([]) == llm.chat([]) == []


def test_options_that_change_a_greedy_answer_match_transformers(generate, reference):
    plain = expected(reference, max_new_tokens=40)
    cases = [
        ({"repetition_penalty": 1.8}, {"repetition_penalty": 1.8}),
        (
            {"logit_bias": {str(plain[0]): -100, 77: 1.5}},
            {"sequence_bias": {(plain[0],): -100.0, (77,): 1.5}},
        ),
        (
            {"allowed_token_ids": LETTERS},
            {"suppress_tokens": sorted(set(range(259)) - set(LETTERS))},
        ),
        ({"stop_token_ids": [plain[3]]}, {"eos_token_id": [EOS, plain[3]]}),
        (
            {"stop_token_ids": [plain[3]], "min_tokens": 6},
            {"eos_token_id": [EOS, plain[3]], "min_new_tokens": 6},
        ),
    ]
    for ours, theirs in cases:
        assert (
            generate(max_tokens=40, **ours)[0].token_ids
            == expected(reference, max_new_tokens=40, **theirs)
            != plain
        )


@pytest.mark.parametrize(("presence", "frequency"), [(2.0, 0.0), (0.0, -0.7)])
def test_presence_and_frequency_penalties_count_generated_tokens(
    generate, reference, presence, frequency
):
    tokens = []
    for _ in range(16):
        counts = torch.bincount(torch.tensor(tokens, dtype=torch.long), minlength=259)
        logits = next_logits(reference, IDS + tokens) - frequency * counts - presence * (counts > 0)
        tokens.append(LETTERS[logits[LETTERS].argmax()])
    [choice] = generate(
        presence_penalty=presence, frequency_penalty=frequency, allowed_token_ids=LETTERS
    )
    assert choice.token_ids == tokens != generate(allowed_token_ids=LETTERS)[0].token_ids


@pytest.mark.parametrize("settings", [{}, {"top_k": 4}, {"top_p": 0.5}, {"min_p": 0.3}])
def test_draws_follow_the_distribution_of_transformers(generate, reference, settings):
    settings = {"temperature": 0.25, "top_k": 0} | settings
    scores = reference.generate(
        input_ids=torch.tensor([IDS]),
        max_new_tokens=1,
        do_sample=True,
        output_scores=True,
        return_dict_in_generate=True,
        **settings,
    ).scores[0][0]
    chances = scores.softmax(-1).numpy()
    draws = [choice.token_ids[0] for choice in generate(n=600, max_tokens=1, seed=5, **settings)]
    shares = np.bincount(draws, minlength=259) / 600
    assert not shares[chances == 0].any()
    assert np.all(np.abs(shares - chances) <= 4 * np.sqrt(chances / 600) + 1 / 600)


def test_a_seed_repeats_and_each_choice_has_its_own(generate):
    first, again, other = (
        [each.token_ids for each in generate(n=3, temperature=1, seed=s)] for s in (7, 7, -70)
    )
    assert first == again
    assert len({tuple(tokens) for tokens in first + other}) == 6
    assert generate(temperature=1, seed=7)[0].token_ids == first[0]
    assert generate(temperature=1)[0].token_ids != generate(temperature=1)[0].token_ids


def test_logprobs_are_the_models_own(generate, reference):
    [choice] = generate(logprobs=3, max_tokens=4, allowed_token_ids=LETTERS)
    for length, (token, position) in enumerate(zip(choice.token_ids, choice.logprobs, strict=True)):
        logprobs = next_logits(reference, IDS + choice.token_ids[:length]).log_softmax(-1)
        assert list(position) == list(dict.fromkeys([token, *logprobs.topk(3).indices.tolist()]))
        for each, found in position.items():
            assert found.logprob == pytest.approx(logprobs[each].item(), abs=1e-4)
            assert found.rank == (logprobs >= logprobs[each]).sum()
            assert found.decoded_token == TOKENIZER.decode([each])
    total = sum(
        position[token].logprob
        for token, position in zip(choice.token_ids, choice.logprobs, strict=True)
    )
    assert choice.cumulative_logprob == pytest.approx(total)


def test_stop_strings(generate):
    settings = {"allowed_token_ids": LETTERS, "temperature": 1, "seed": 3, "max_tokens": 60}
    text = generate(**settings)[0].text
    stop = text[10:13]
    start = text.index(stop)
    [cut] = generate(stop=["zzz", stop], logprobs=0, **settings)
    assert (cut.text, cut.finish_reason, cut.stop_reason) == (text[:start], "stop", stop)
    assert len(cut.token_ids) == len(cut.logprobs) == start + 3
    assert (
        generate(stop=stop, include_stop_str_in_output=True, **settings)[0].text
        == text[: start + 3]
    )
    assert (
        generate(stop=text[0], min_tokens=5, **settings)[0].text == text[: text.index(text[0], 5)]
    )
    [whole] = generate(stop=text[-2:] + "z", **settings)
    assert (whole.text, whole.finish_reason) == (text, "length")


def test_eos_and_stop_tokens(generate):
    [ended] = generate(logit_bias={EOS: 100}, skip_special_tokens=False)
    assert (ended.token_ids, ended.text, ended.finish_reason, ended.stop_reason) == (
        [EOS],
        "",
        "stop",
        None,
    )
    [ignored] = generate(
        logit_bias={EOS: 100}, ignore_eos=True, max_tokens=2, skip_special_tokens=False
    )
    assert (ignored.text, ignored.finish_reason) == ("</s></s>", "length")
    assert generate(logit_bias={EOS: 100}, ignore_eos=True)[0].text == ""
    [stopped] = generate(allowed_token_ids=LETTERS[:1], stop_token_ids=LETTERS)
    assert (stopped.text, stopped.stop_reason) == ("", LETTERS[0])
    assert generate(allowed_token_ids=LETTERS, detokenize=False)[0].text == ""


def test_bad_words(generate):
    settings = {"allowed_token_ids": LETTERS, "max_tokens": 30}
    word = generate(**settings)[0].text[1:3]
    assert word not in generate(bad_words=[word], **settings)[0].text


def test_the_context_bounds_prompts_and_outputs(llm):
    params = SamplingParams(max_tokens=1000, min_tokens=500, ignore_eos=True)
    [clamped] = llm.generate([[5] * 250], params)[0].outputs
    assert (len(clamped.token_ids), clamped.finish_reason) == (6, "length")
    long = "x" * 300 + "end"
    with pytest.raises(RequestError, match=r"256 tokens.*303 tokens.*truncate_prompt_tokens"):
        llm.generate(long)
    [output] = llm.generate(long, params, tokenization_kwargs={"truncate_prompt_tokens": -1})
    assert output.prompt_token_ids == TOKENIZER.encode(long)[-255:]


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"regex": r"\d{3}-[a-c]{2}"}, r"\d{3}-[a-c]{2}"),
        ({"choice": ["yes", "nö", "😀"]}, "yes|nö|😀"),
        ({"grammar": 'root ::= "SELECT " ("a" | "b")'}, "SELECT [ab]"),
        ({"grammar": 'start: "x" /[0-9]/'}, r"x\d"),
        (
            {"json": {"type": "array", "items": {"enum": [1]}, "minItems": 1, "maxItems": 1}},
            r"\[\s*1\s*\]",
        ),
    ],
)
def test_structured_output(generate, constraint, pattern):
    params = StructuredOutputsParams(**constraint)
    for choice in generate(
        structured_outputs=params, n=4, temperature=1, seed=0, max_tokens=200, ignore_eos=True
    ):
        assert re.fullmatch(pattern, choice.text)
        assert choice.finish_reason == "stop"


def test_a_json_schema_is_followed(generate):
    properties = {"name": {"type": "string", "maxLength": 4}, "ok": {"type": "boolean"}}
    schema = {
        "type": "object",
        "properties": properties,
        "required": ["name", "ok"],
        "additionalProperties": False,
    }
    params = StructuredOutputsParams(json=json.dumps(schema), disable_any_whitespace=True)
    for choice in generate(guided_decoding=params, n=3, temperature=1, seed=0, max_tokens=100):
        assert list(json.loads(choice.text)) == ["name", "ok"]


@pytest.mark.parametrize(
    ("prompt", "settings", "message"),
    [
        ([259], {}, "Token id 259 in prompt"),
        ([3, -1], {}, "from 0 to 258"),
        ([3, 1.5], {}, "must hold token ids"),
        ([2**70], {}, "must hold token ids"),
        ("", {}, "no tokens"),
        ("\ud800", {}, "surrogate"),
        ({"prompt": "a\udc00"}, {}, "surrogate"),
        (None, {}, "must be text"),
        ({"prompt": "x", "multi_modal_data": {"video": "a"}}, {}, "video are not supported"),
        ("x", {"logit_bias": {259: 1}}, "in logit_bias"),
        ("x", {"logit_bias": {"one": 1}}, "keys of logit_bias"),
        ("x", {"stop_token_ids": [999]}, "in stop_token_ids"),
        ("x", {"allowed_token_ids": [EOS], "min_tokens": 1}, "no token to choose"),
        ("x", {"logprobs": 21}, "max-logprobs"),
        ("x", {"structured_outputs": StructuredOutputsParams(regex="(")}, "regex cannot be used"),
        (
            "x",
            {"structured_outputs": StructuredOutputsParams(regex="a"), "min_tokens": 3},
            "min_tokens",
        ),
    ],
)
def test_a_bad_request_is_refused_before_any_of_its_call_runs(llm, prompt, settings, message):
    steps = llm.llm_engine.stats.steps
    with pytest.raises(RequestError, match=message):
        llm.generate(
            ["fine", prompt], [SamplingParams(), SamplingParams(**settings)], use_tqdm=False
        )
    assert llm.llm_engine.stats.steps == steps


def test_other_mistakes_are_named(llm, loras, tmp_path):
    with pytest.raises(RequestError, match="2 prompts, but lora_request has 3"):
        llm.generate(["a", "b"], lora_request=loras)
    with pytest.raises(RequestError, match="--runner pooling"):
        llm.embed("a")
    with pytest.raises(NotFoundError):
        llm.generate(["a", "b"], lora_request=[loras[0], LoRARequest("gone", 9, tmp_path / "gone")])
    params = SamplingParams()
    params.temperature = float("nan")
    with pytest.raises(RequestError, match="temperature"):
        llm.generate("a", params)
    assert llm._engine.catalog.paths.find("a", loras[0].path).requests == 0


def test_chat_uses_each_adapters_template_tokens_and_defaults(llm, loras, tiny_llama, tmp_path):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<done>"})
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}{{ eos_token }}{% endfor %}"
    resized = reference_model(tiny_llama)
    resized.resize_token_embeddings(260, mean_resizing=False)
    resized.save_pretrained(tmp_path / "resized")
    folder = save_adapter(
        tmp_path / "resized", tmp_path / "own", modules_to_save=["embed_tokens", "lm_head"]
    )
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text('{"max_new_tokens": 3, "top_k": 1}')
    own, messages = LoRARequest("own", 20, folder), [{"role": "user", "content": "hi"}]

    theirs, base = llm.chat([messages, messages], lora_request=[own, loras[0]])
    assert (theirs.prompt, theirs.prompt_token_ids[-1]) == ("hi<done>", 259)
    assert base.prompt == TOKENIZER.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
    )
    assert (theirs.metrics.max_tokens, base.metrics.max_tokens) == (3, 16)
    [stopped] = llm.chat(messages, SamplingParams(logit_bias={259: 100}), lora_request=own)[
        0
    ].outputs
    assert (stopped.token_ids, stopped.finish_reason) == ([259], "stop")
    choice = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["ok"]))
    assert llm.chat(messages, choice, lora_request=own)[0].outputs[0].text == "ok"
    with pytest.raises(RequestError, match="vocabulary of adapter 'a'"):
        llm.generate([259], lora_request=loras[0])


def test_an_id_reused_for_another_path_or_new_files_never_serves_the_old_weights(
    llm, loras, tmp_path
):
    def answer(request):
        [output] = llm.generate(PROMPT, SamplingParams(temperature=0), lora_request=request)
        return output.adapter_digest, output.outputs[0].token_ids

    shutil.copytree(loras[0].path, tmp_path / "moving")
    moving = LoRARequest("same", 30, tmp_path / "moving")
    assert answer(moving) == answer(loras[0])
    assert answer(LoRARequest("same", 30, loras[1].path)) == answer(loras[1]) != answer(loras[0])
    shutil.copytree(loras[2].path, tmp_path / "moving", dirs_exist_ok=True)
    assert answer(moving) == answer(loras[2])
    (tmp_path / "moving" / "adapter_model.safetensors").write_bytes(b"cut")
    with pytest.raises(AdapterError):
        answer(moving)


def test_adding_pinning_and_removing(llm, tiny_llama, tmp_path):
    engine, request = (
        llm.llm_engine,
        LoRARequest("kept", 40, save_adapter(tiny_llama, tmp_path / "kept", seed=40)),
    )
    assert engine.add_lora(request) and 40 in engine.list_loras()
    assert engine.pin_lora(40) and llm._engine.catalog.paths.find("kept", request.path).pinned
    assert engine.remove_lora(40) and 40 not in engine.list_loras()
    assert not engine.remove_lora(40)
    with pytest.raises(NotFoundError, match="add_lora"):
        engine.pin_lora(40)


def test_the_prefix_cache_can_be_salted_and_reset(llm):
    def cached(**extra):
        return llm.generate({"prompt": "p" * 40, **extra}, SamplingParams(max_tokens=1))[
            0
        ].num_cached_tokens

    assert [cached(), cached(), cached(cache_salt="tenant")] == [0, 32, 0]
    assert llm.reset_prefix_cache() and cached() == 0


def test_a_callers_use_of_the_tokenizer_changes_nothing(llm):
    llm.get_tokenizer()(["a", "bcdef"], truncation=True, max_length=2, padding=True)
    assert llm.generate(PROMPT)[0].prompt_token_ids == IDS


def test_it_works_inside_a_running_loop_and_shows_progress(llm, capsys):
    async def notebook():
        return llm.generate(["a", "b"])

    assert len(asyncio.run(notebook())) == 2
    assert "2/2" in capsys.readouterr().err


def test_ctrl_c_aborts_the_calls_requests(llm):
    def interrupt(**_):
        class Bar:
            n = 0
            __enter__ = lambda self: self  # noqa: E731
            __exit__ = lambda self, *_: None  # noqa: E731

            def update(self, _):
                if llm.llm_engine.stats.running:
                    signal.raise_signal(signal.SIGINT)

        return Bar()

    before = llm._engine.generation_tokens_total
    with pytest.raises(KeyboardInterrupt):
        llm.generate(
            "a", SamplingParams(n=2000, max_tokens=None, ignore_eos=True), use_tqdm=interrupt
        )
    deadline = time.monotonic() + 60
    while llm._engine.unfinished and time.monotonic() < deadline:
        time.sleep(0.01)
    assert llm.llm_engine.stats.running == llm.llm_engine.stats.waiting == 0
    assert llm._engine.generation_tokens_total - before < 2000 * 255
    assert llm.generate("a")[0].finished


def test_without_a_tokenizer_ids_work_and_the_model_is_freed_with_the_last_reference(
    tiny_llama, tmp_path
):
    def live():
        models = sum(type(each) is torch.nn.ModuleList for each in gc.get_objects())
        return models, {
            each
            for each in threading.enumerate()
            if each.name in ("manylora-engine", "manylora-front-end")
        }

    shutil.copy(tiny_llama / "config.json", tmp_path)
    gc.collect()
    before = live()
    llm = LLM(tmp_path, load_format="dummy", skip_tokenizer_init=True, device="cpu")
    [choice] = llm.generate([3, 4], SamplingParams(max_tokens=3, ignore_eos=True, logprobs=1))[
        0
    ].outputs
    assert (len(choice.token_ids), choice.text) == (3, "")
    assert live() != before
    del llm
    assert live() == before


def test_an_engine_that_breaks_gives_its_cause(tiny_llama, monkeypatch):
    from manylora.runner.runner import Runner

    with LLM(tiny_llama, skip_tokenizer_init=True, device="cpu") as llm:
        with pytest.raises(RequestError, match="skip_tokenizer_init"):
            llm.generate("text")
        monkeypatch.setattr(Runner, "forward", lambda *_: 1 / 0)
        for _ in range(2):
            with pytest.raises(EngineDeadError, match="ZeroDivisionError") as caught:
                llm.generate([3])
            assert isinstance(caught.value.__cause__, ZeroDivisionError)
    with pytest.raises(EngineDeadError, match="shut down"):
        llm.generate([3])


@pytest.mark.gpu
def test_shutdown_frees_the_gpus_memory(tiny_llama, tiny_adapters):
    gc.collect()  # an earlier test's engine must not count
    before = torch.cuda.memory_allocated()
    with LLM(
        tiny_llama, kv_cache_memory_bytes="256MiB", adapter_memory="256MiB", max_num_seqs=4
    ) as llm:
        assert (
            llm.generate(PROMPT, lora_request=LoRARequest("a", 1, tiny_adapters["a"]))[
                0
            ].adapter_name
            == "a"
        )
        assert torch.cuda.memory_allocated() > before + 2**28
    assert torch.cuda.memory_allocated() < before + 2**24


def test_a_chat_with_half_a_surrogate_pair_is_refused(llm):
    messages = [{"role": "user", "content": [{"type": "text", "text": "a\ud83d"}]}]
    with pytest.raises(RequestError, match="surrogate") as caught:
        llm.chat(messages)
    assert caught.value.param == "messages"


def test_half_a_surrogate_pair_that_the_bases_template_writes_is_refused(tiny_llama):
    llm = LLM(tiny_llama, device="cpu", chat_template=r'{{ messages[0].content + "\ud83d" }}')
    with llm, pytest.raises(RequestError, match="surrogate"):
        llm.chat([{"role": "user", "content": "a"}])


def test_token_ids_may_be_the_items_of_a_tensor(llm):
    ids = list(torch.tensor(LETTERS))
    params = SamplingParams(allowed_token_ids=ids[:2], suppress_tokens=ids[:1], stop_token_ids=ids)
    [output] = llm.generate(PROMPT, params, use_tqdm=False)
    assert output.outputs[0].token_ids == [LETTERS[1]]
    assert output.outputs[0].stop_reason == LETTERS[1]


@pytest.mark.parametrize("name", ["stop_token_ids", "allowed_token_ids", "suppress_tokens"])
@pytest.mark.parametrize("item", ["5", 5.0, None])
def test_what_is_no_token_id_is_refused_by_its_field(llm, name, item):
    with pytest.raises(RequestError, match="must hold token ids") as caught:
        llm.generate(PROMPT, SamplingParams(**{name: [item]}), use_tqdm=False)
    assert caught.value.param == name
