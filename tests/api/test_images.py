"""Images through `LLM` and `AsyncLLM`, and through the routes that pool."""

import asyncio
import json
import shutil

import numpy as np
import pytest
import torch

from manylora import (
    LLM,
    AsyncEngineArgs,
    AsyncLLM,
    LoRARequest,
    PoolingParams,
    RequestError,
    SamplingParams,
)
from manylora.chat.conversation import read_scored
from manylora.engine.thread import ThreadChannel
from manylora.images.urls import ImageUrls
from manylora.text.chat import ChatOptions
from tests.support.marks import quick
from tests.support.pictures import (
    file_of,
    image_url_part,
    open_processor,
    picture,
    reference_inputs,
    text,
    user,
)
from tests.support.server import lora_modules, serve
from tests.support.vision import IMAGE_TOKEN, open_vision_model, save_model_and_adapter

FIRST = picture(72, 40, seed=1)
SECOND = picture(30, 50, seed=2)
IMAGE = {"type": "image"}
MARKER = "<|vision_start|><|image_pad|><|vision_end|>"
ONE_TOKEN = SamplingParams(temperature=0, max_tokens=1, logprobs=0)
NAMES = ("mistral3", "qwen3.5", "qwen2.5-vl", "gemma3", "gemma4-large", "smolvlm")
SIZES = {"device": "cpu", "max_model_len": 512}
PAIR_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}: {% for part in message.content %}"
    "{{ part.text or '" + MARKER + "' }}{% endfor %}{% endfor %}</s>"
)
RERANKER = {
    "architectures": ["Qwen3VLForSequenceClassification"],
    "classifier_from_token": ["n", "y"],
    "is_original_qwen3_reranker": True,
}


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return save_model_and_adapter("qwen3-vl", tmp_path_factory.mktemp("qwen"))


@torch.no_grad()
def gap(result, model, inputs):
    assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
    [output] = result.outputs
    expected = model(**inputs).logits[0, -1].log_softmax(-1)[output.token_ids[0]]
    return abs(output.cumulative_logprob - float(expected))


@pytest.mark.parametrize("name", quick(NAMES, "mistral3"))
def test_every_form_of_prompt_gives_pefts_answer(name, tmp_path):
    base, adapter = save_model_and_adapter(name, tmp_path)
    processor = open_processor(base)
    messages = user(IMAGE, text("or"), IMAGE)
    inputs = reference_inputs(processor, messages, [FIRST, SECOND])
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    token_ids = processor.tokenizer.encode(prompt, add_special_tokens=False)
    prompts = [
        {"prompt": prompt, "multi_modal_data": {"image": [FIRST, SECOND], "video": None}},
        {"prompt": prompt, "multi_modal_data": {"image": [np.array(FIRST), file_of(SECOND)]}},
        {"prompt_token_ids": token_ids, "multi_modal_data": {"image": [FIRST, SECOND]}},
        {
            "prompt_token_ids": inputs["input_ids"][0],
            "multi_modal_data": {"image": [FIRST, SECOND]},
        },
    ]
    chats = [
        user({"type": "image_pil", "image_pil": FIRST}, text("or"), image_url_part(SECOND)),
        user({"type": "image", "image": FIRST}, "or", {"image_pil": SECOND}),
    ]
    options = {"lora_request": LoRARequest("a", 1, str(adapter)), "use_tqdm": False}
    with LLM(base, **SIZES) as llm:
        plain = {"add_special_tokens": False}
        results = llm.generate(prompts, ONE_TOKEN, tokenization_kwargs=plain, **options)
        results += llm.chat(chats, ONE_TOKEN, **options)
    assert results[0].prompt == results[-1].prompt == prompt
    peft = open_vision_model(base, adapter)
    assert max(gap(result, peft, inputs) for result in results) < 1e-4
    assert gap(results[0], open_vision_model(base), inputs) > 0.02


@pytest.mark.slow
def test_gemma_3_pans_and_scans_when_asked(tmp_path):
    base, adapter = save_model_and_adapter("gemma3", tmp_path)
    keywords = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}
    inputs = reference_inputs(open_processor(base), user(IMAGE), [FIRST], **keywords)
    assert len(inputs["pixel_values"]) == 3
    with LLM(base, mm_processor_kwargs=keywords, **SIZES) as llm:
        lora = LoRARequest("a", 1, str(adapter))
        [result] = llm.chat(user(image_url_part(FIRST)), ONE_TOKEN, lora_request=lora)
    assert gap(result, open_vision_model(base, adapter), inputs) < 1e-4


def test_prompts_have_their_own_settings_and_their_own_refusals(qwen):
    def count(**prompt):
        given = {"prompt": MARKER, "multi_modal_data": {"image": FIRST}} | prompt
        [result] = llm.generate(given, ONE_TOKEN, use_tqdm=False)
        return result.prompt_token_ids.count(IMAGE_TOKEN)

    with LLM(qwen[0], **SIZES) as llm:
        assert (count(), count(mm_processor_kwargs={"max_pixels": 1024})) == (45, 10)
        for prompt, cause in [
            ({"prompt": "No placeholder"}, "0 times, for 1 images. It must have <.vision_start"),
            ({"multi_modal_data": {"audio": (np.zeros(9), 16000)}}, "audio and video are not"),
            ({"multi_modal_data": {"image": torch.zeros(45, 64)}}, "embeddings are not supported"),
            ({"multi_modal_data": {"image": __file__}}, "must begin with data:"),
        ]:
            with pytest.raises(RequestError, match=cause):
                count(**prompt)
    with LLM(qwen[0], limit_mm_per_prompt={"image": 0}, **SIZES) as llm:
        assert llm.llm_engine.info.images is None
        with pytest.raises(RequestError, match="served as text only, by --language-model-only"):
            count()


@pytest.mark.slow
async def test_async_llm_takes_images_without_a_tokenizer(qwen):
    base, adapter = qwen
    inputs = open_processor(base)(text=[MARKER], images=[FIRST], return_tensors="pt")
    token_ids = inputs["input_ids"][0].tolist()
    start = token_ids.index(IMAGE_TOKEN)
    del token_ids[start : start + 44]
    prompt = {"prompt_token_ids": token_ids, "multi_modal_data": {"image": FIRST}}
    with AsyncLLM.from_engine_args(AsyncEngineArgs(base, skip_tokenizer_init=True, **SIZES)) as llm:
        lora = LoRARequest("a", 1, str(adapter))
        [result] = [each async for each in llm.generate(prompt, ONE_TOKEN, "a", lora)]
    assert gap(result, open_vision_model(base, adapter), inputs) < 1e-4


async def test_requests_wait_for_room_for_their_files_and_pixels(qwen, tmp_path, monkeypatch):
    monkeypatch.setattr("manylora.frontend.images._UNDECODED_FILES", 3)
    FIRST.save(tmp_path / "a.png")
    prompt = {"prompt": MARKER, "multi_modal_data": {"image": tmp_path / "a.png"}}
    room = {"max_pending_pixels": 2 * 72 * 40, "allowed_local_media_path": str(tmp_path)}
    read = ImageUrls.read
    files = []
    monkeypatch.setattr(ImageUrls, "read", lambda *given: files.append(1) or read(*given))

    async def ask(**params):
        params = SamplingParams(**{"max_tokens": 3, "ignore_eos": True} | params)
        results = [each async for each in llm.generate(prompt, params)]
        return results[-1].outputs[0].finish_reason

    args = AsyncEngineArgs(qwen[0], **room, **SIZES)
    with AsyncLLM.from_engine_args(args, channel=ThreadChannel) as llm:
        ends = []
        llm.on_job_done = lambda job: ends.append((llm.unfinished, len(files) - len(ends)))
        async with asyncio.timeout(120):
            for _ in range(3):  # each is refused once it has its room
                with pytest.raises(RequestError, match="logit_bias"):
                    await ask(logit_bias={10**6: 1})
            files.clear()
            assert await asyncio.gather(*(ask() for _ in range(12))) == ["length"] * 12
            assert max(running for running, _ in ends) == 2
            assert max(held for _, held in ends) <= 2 + 3

            waiting = [asyncio.create_task(ask(max_tokens=400)) for _ in range(8)]
            await llm.wait_until(lambda: llm.unfinished)
            await llm.pause_generation(mode="abort")
            assert await asyncio.gather(*waiting) == ["abort"] * 8


@torch.no_grad()
def reference_embedding(model, processor, prompt, images=None, **keywords):
    inputs = processor(
        text=[prompt], images=images, return_tensors="pt", add_special_tokens=False, **keywords
    )
    hidden = model.base_model.model.model(**inputs).last_hidden_state[0, -1]
    return torch.nn.functional.normalize(hidden, dim=0).numpy()


def test_an_embedder_takes_images_as_its_sentence_transformers_folder_says(qwen, tmp_path):
    base = shutil.copytree(qwen[0], tmp_path / "base")
    message = {"method": "forward", "method_output_name": "last_hidden_state"}
    modules = [("", "Transformer"), ("1_Pooling", "Pooling"), ("2_Normalize", "Normalize")]
    files = {
        "modules.json": [
            {"path": path, "type": f"sentence_transformers.models.{kind}"} for path, kind in modules
        ],
        "1_Pooling/config.json": {"pooling_mode": "lasttoken"},
        "config_sentence_transformers.json": {"prompts": {"a": "See."}, "default_prompt_name": "a"},
        "sentence_bert_config.json": {
            "modality_config": {"image": message, "message": message | {"format": "structured"}},
            "processing_kwargs": {"image": {"size": {"shortest_edge": 64, "longest_edge": 1024}}},
        },
    }
    for name, content in files.items():
        (base / name).parent.mkdir(exist_ok=True)
        (base / name).write_text(json.dumps(content))
    rendered = f"<s>system\nSee.</s><s>user\n{MARKER}A cat</s>"
    peft = open_vision_model(*qwen)
    processor = open_processor(base)
    size = files["sentence_bert_config.json"]["processing_kwargs"]["image"]
    expected = reference_embedding(peft, processor, rendered, [FIRST], **size)
    query = reference_embedding(peft, processor, "<s>system\nSee.</s><s>user\nFind</s>")

    prompts = [
        {"prompt": each, "multi_modal_data": {"image": FIRST}} for each in ("A cat", rendered)
    ]
    plain = {"add_special_tokens": False}
    options = {"lora_request": LoRARequest("a", 1, str(qwen[1])), "use_tqdm": False}
    with LLM(base, runner="pooling", **SIZES) as llm:
        for result in llm.embed(prompts, tokenization_kwargs=plain, **options):
            np.testing.assert_allclose(result.outputs.data, expected, atol=1e-4)
        [from_base] = llm.embed(prompts[0], use_tqdm=False)
        document = {"content": [image_url_part(FIRST), text("A cat")]}
        [scored] = llm.score("Find", document, **options)
    assert np.abs(from_base.outputs.data - expected).max() > 0.02
    assert scored.outputs.score == pytest.approx(float(query @ expected), abs=1e-4)


@torch.no_grad()
def reference_score(model, processor, query, document, images):
    prompt = f"<s>query: {query}<s>document: {document}</s>"
    inputs = processor(text=[prompt], images=images, return_tensors="pt", add_special_tokens=False)
    no, yes = model(**inputs).logits[0, -1, processor.tokenizer.convert_tokens_to_ids(["n", "y"])]
    return float(yes - no)


def test_a_reranker_scores_pairs_with_images(qwen):
    peft = open_vision_model(*qwen)
    processor = open_processor(qwen[0])
    query = {"content": [image_url_part(FIRST), text("Find")]}
    documents = [{"content": [text("A cat"), image_url_part(SECOND)]}, "A dog"]
    expected = [
        reference_score(peft, processor, f"{MARKER}Find", f"A cat{MARKER}", [FIRST, SECOND]),
        reference_score(peft, processor, f"{MARKER}Find", "A dog", [FIRST]),
    ]
    raw = {"pooling_params": PoolingParams(use_activation=False), "chat_template": PAIR_TEMPLATE}
    with LLM(qwen[0], runner="pooling", hf_overrides=RERANKER, **SIZES) as llm:
        results = llm.score(query, documents, lora_request=LoRARequest("a", 1, str(qwen[1])), **raw)
        from_base = llm.score(query, documents, **raw)
        with pytest.raises(RequestError, match="needs a cross-encoder with a template"):
            llm.score(query, documents)
    assert [result.outputs.score for result in results] == pytest.approx(expected, abs=1e-4)
    assert [result.outputs.score for result in from_base] != pytest.approx(expected, abs=0.02)


async def test_a_query_is_not_repeated_without_bound(qwen, monkeypatch):
    monkeypatch.setattr("manylora.frontend.images._MAX_FEATURES", 45 * 9)
    args = AsyncEngineArgs(qwen[0], runner="pooling", hf_overrides=RERANKER, **SIZES)
    template = ChatOptions(chat_template=PAIR_TEMPLATE, add_generation_prompt=False)
    with AsyncLLM.from_engine_args(args, channel=ThreadChannel) as llm:
        for images, documents, cause in [(17, 2048, "32,768 parts"), (1, 10, "405 tokens")]:
            query = read_scored([image_url_part(FIRST)] * images, "the query")
            with await llm.open(None) as model, pytest.raises(RequestError, match=cause):
                await llm.score(model, [query], ["A cat"] * documents, template=template)


def test_the_routes_that_pool_take_images(qwen):
    base, adapter = qwen
    peft = open_vision_model(base, adapter)
    processor = open_processor(base)
    vectors = [
        reference_embedding(peft, processor, f"<s>user\n{MARKER}</s>", [image])
        for image in (FIRST, SECOND)
    ]
    query, other = ({"content": [image_url_part(image)]} for image in (FIRST, SECOND))
    with serve(
        base, "--runner", "pooling", "--device", "cpu", *lora_modules({"a": adapter})
    ) as api:
        embedded = api.post("/v1/embeddings", model="a", messages=user(*query["content"])).json()
        scored = api.post("/score", model="a", queries=query, documents=[other, query]).json()
        ranked = api.post(
            "/v2/rerank", model="a", query=query, documents=["A", other, query]
        ).json()
    np.testing.assert_allclose(embedded["data"][0]["embedding"], vectors[0], atol=1e-4)
    assert embedded["usage"]["prompt_tokens"] == 54
    similarities = [float(vectors[0] @ vectors[1]), 1]
    assert [each["score"] for each in scored["data"]] == pytest.approx(similarities, abs=1e-4)
    best = ranked["results"][0]
    assert (best["index"], best["document"]["multi_modal"]) == (2, query["content"])
