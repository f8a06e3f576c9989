"""Images on every route, through real clients, against transformers' processor and PEFT."""

import base64
import functools
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from types import SimpleNamespace

import anthropic
import msgspec
import numpy as np
import openai
import psutil
import pytest
import torch
from PIL import Image

from manylora.cli import main
from tests.support.pictures import (
    data_url,
    file_of,
    image_url_part,
    open_processor,
    picture,
    reference_inputs,
    text,
    user,
)
from tests.support.server import healthy_router, lora_modules, serve
from tests.support.vision import (
    IMAGE_TOKEN,
    VISION_FAMILIES,
    open_vision_model,
    save_vision_adapter,
    save_vision_model,
)

FIRST = picture(72, 40, seed=1)
SECOND = picture(72, 40, seed=2)
IMAGE = {"type": "image"}
GREEDY = {"temperature": 0, "max_tokens": 4}
EXTRAS = {"ignore_eos": True, "return_token_ids": True, "logit_bias": {IMAGE_TOKEN: -100}}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("vision")
    base = save_vision_model("qwen3-vl", root / "base")
    adapters = {"tower": save_vision_adapter(base, root / "tower")}
    small = VISION_FAMILIES["qwen3-vl"].image_processor | {"max_pixels": 1024}
    for name, file, content in [
        ("own", "preprocessor_config.json", small),
        ("limited", "image_limit.json", {"max_width": 36}),
    ]:
        adapters[name] = shutil.copytree(adapters["tower"], root / name)
        (adapters[name] / file).write_text(json.dumps(content))
    media = root / "media"
    media.mkdir()
    FIRST.save(media / "first.png")
    return SimpleNamespace(base=base, adapters=adapters, media=media)


@pytest.fixture(scope="module")
def host(files):
    handler = functools.partial(SimpleHTTPRequestHandler, directory=files.media)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def server(files, host):
    flags = [
        *("--served-model-name", "base", "--device", "cpu", "--max-model-len", "400"),
        *("--allowed-media-domains", host, "--allowed-local-media-path", files.media),
        *("--limit-mm-per-prompt", '{"image": 8, "video": 0}', "--max-image-pixels", "160000"),
        *("--enable-tower-connector-lora", "--mm-encoder-tp-mode", "data", "--allow-runtime-lora"),
    ]
    with serve(files.base, *flags, *lora_modules(files.adapters)) as running:
        yield running


@pytest.fixture(scope="module")
def processor(files):
    return open_processor(files.base)


@pytest.fixture(scope="module")
def peft(files):
    return open_vision_model(files.base, files.adapters["tower"])


def chat(server, model, messages, **extra):
    return server.client.chat.completions.create(
        model=model, messages=messages, logprobs=True, extra_body=EXTRAS | extra, **GREEDY
    )


def logprobs_of(reply):
    return np.array([entry.logprob for entry in reply.choices[0].logprobs.content])


@torch.no_grad()
def gap(reply, model, inputs):
    """The largest distance of a reply's logprobs from a reference model's."""
    generated = torch.tensor([reply.choices[0].token_ids])
    inputs = dict(inputs, attention_mask=None)
    inputs["input_ids"] = torch.cat([inputs["input_ids"], generated[:, :-1]], 1)
    inputs["mm_token_type_ids"] = (inputs["input_ids"] == IMAGE_TOKEN).long()
    logits = model(**inputs, use_cache=False).logits[0, -generated.shape[1] :]
    expected = logits.log_softmax(-1).gather(1, generated.T)[:, 0].numpy()
    return np.abs(logprobs_of(reply) - expected).max()


def test_a_chat_gives_pefts_answer_and_counts_the_images_tokens(server, files, processor, peft):
    tall = picture(20, 90)
    inputs = reference_inputs(processor, user(IMAGE, text("or"), IMAGE), [FIRST, tall])
    messages = user(image_url_part(FIRST), text("or"), image_url_part(tall))
    reply = chat(server, "tower", messages)
    assert reply.prompt_token_ids == inputs["input_ids"][0].tolist()
    assert reply.usage.prompt_tokens == len(reply.prompt_token_ids)
    assert gap(reply, peft, inputs) < 1e-4
    assert gap(reply, open_vision_model(files.base), inputs) > 0.05
    tokenized = server.post("/tokenize", model="tower", messages=messages).json()
    assert tokenized["tokens"] == reply.prompt_token_ids


def test_an_adapters_processor_files_and_size_limit_apply(server, files, processor, peft):
    messages = user(image_url_part(FIRST))
    own = open_processor(files.base, files.adapters["own"])
    shrunk = FIRST.resize((36, 20), Image.Resampling.LANCZOS)
    expected = {
        "tower": reference_inputs(processor, user(IMAGE), [FIRST]),
        "own": reference_inputs(own, user(IMAGE), [FIRST]),
        "limited": reference_inputs(processor, user(IMAGE), [shrunk]),
    }
    with ThreadPoolExecutor() as pool:
        replies = list(pool.map(lambda name: chat(server, name, messages), expected))
    for reply, inputs in zip(replies, expected.values(), strict=True):
        assert gap(reply, peft, inputs) < 1e-4
    assert len({reply.usage.prompt_tokens for reply in replies}) == 3
    assert len({reply.system_fingerprint.partition("@")[2] for reply in replies}) == 3
    asked = chat(server, "tower", messages, mm_processor_kwargs={"max_pixels": 1024})
    assert gap(asked, peft, expected["own"]) < 1e-4


def test_a_mix_keeps_its_parts_size_limit_which_must_agree(server):
    def load(**mix):
        return server.post("/v1/load_lora_adapter", lora_name="mix", mix=mix)

    assert "settings for generation or images" in load(tower=0.5, limited=0.5).text
    assert load(limited=1).is_success
    mixed, own = (chat(server, name, user(image_url_part(FIRST))) for name in ("mix", "limited"))
    assert mixed.prompt_token_ids == own.prompt_token_ids


def test_the_prefix_cache_goes_by_the_pixels(server, processor, peft):
    def ask(data):
        reply = chat(server, "tower", user(image_url_part(data), text("?" * 20)), cache_salt="own")
        return reply, reply.usage.prompt_tokens_details.cached_tokens

    ask(FIRST)
    assert ask(file_of(FIRST, "BMP"))[1] >= 64
    other, cached = ask(SECOND)
    assert cached == 0
    assert (
        gap(other, peft, reference_inputs(processor, user(IMAGE, text("?" * 20)), [SECOND])) < 1e-4
    )


def test_every_way_to_send_a_picture_gives_the_same_answer(server, files, host):
    exif = Image.Exif()
    exif[274] = 6
    urls = [
        data_url(FIRST),
        f"http://{host}/first.png",
        (files.media / "first.png").as_uri(),
        data_url(file_of(FIRST.transpose(Image.Transpose.ROTATE_90), exif=exif)),
        data_url(file_of(FIRST.convert("RGBA"), "WEBP", lossless=True)),
        data_url(SECOND),
    ]
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    first, *same, other = (logprobs_of(chat(server, "tower", user(part))) for part in parts)
    np.testing.assert_allclose(same, [first] * len(same), atol=1e-5)
    assert np.abs(other - first).max() > 0.01


def test_responses_and_messages_take_images_also_in_results(server):
    """The template has no calls, so each history begins at the result."""
    encoded = base64.b64encode(file_of(FIRST)).decode()
    block = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": encoded},
    }
    part = {"type": "input_image", "image_url": data_url(FIRST), "detail": "auto"}
    client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
    options = {"model": "tower", "extra_body": {"temperature": 0, "ignore_eos": True}}
    result = {"role": "tool", "tool_call_id": "a", "content": [image_url_part(FIRST)]}
    cases = [
        (user(image_url_part(FIRST)), user(part), user(block)),
        (
            [result],
            [{"type": "function_call_output", "call_id": "a", "output": [part]}],
            user({"type": "tool_result", "tool_use_id": "a", "content": [block]}),
        ),
    ]
    for messages, items, blocks in cases:
        expected = server.client.chat.completions.create(messages=messages, max_tokens=8, **options)
        assert expected.usage.prompt_tokens > 45
        response = server.client.responses.create(input=items, max_output_tokens=8, **options)
        assert response.output_text == expected.choices[0].message.content
        assert response.usage.input_tokens == expected.usage.prompt_tokens
        with client.messages.stream(messages=blocks, max_tokens=8, **options) as stream:
            assert stream.get_final_text() == expected.choices[0].message.content
        counted = client.messages.count_tokens(model="tower", messages=blocks)
        assert counted.input_tokens == expected.usage.prompt_tokens


def as_features(inputs, token_ids, dtype=torch.float32):
    """As vLLM serializes the tensors of one image."""

    def field(tensor):
        raw = msgspec.msgpack.Ext(3, tensor.contiguous().view(torch.uint8).numpy().tobytes())
        kind = str(tensor.dtype).removeprefix("torch.")
        return {"data": [kind, tensor.shape, raw], "field": ["batched", {}]}

    item = {
        "pixel_values": field(inputs["pixel_values"].to(dtype)),
        "image_grid_thw": field(inputs["image_grid_thw"][0]),
    }
    place = {"offset": token_ids.index(IMAGE_TOKEN), "length": token_ids.count(IMAGE_TOKEN)}
    return {
        "mm_hashes": {"image": ["the same for every image"]},
        "mm_placeholders": {"image": [place]},
        "kwargs_data": {"image": [base64.b64encode(msgspec.msgpack.encode(item)).decode()]},
    }


def test_trainers_send_token_ids_with_files_or_tensors(server, processor):
    def generate(token_ids, **images):
        sampling = GREEDY | EXTRAS | {"logprobs": 0}
        return server.post(
            "/inference/v1/generate",
            model="tower",
            token_ids=token_ids,
            sampling_params=sampling,
            **images,
        )

    def logprobs(answer):
        return [entry["logprob"] for entry in answer.json()["choices"][0]["logprobs"]["content"]]

    for image in (FIRST, SECOND):
        expected = chat(server, "tower", user(image_url_part(image)))
        expanded = expected.prompt_token_ids
        start = expanded.index(IMAGE_TOKEN)
        short = expanded[: start + 1] + expanded[start + expanded.count(IMAGE_TOKEN) :]
        inputs = reference_inputs(processor, user(IMAGE), [image])
        parts = [{"type": "image_url", "url": data_url(image)}]
        for answer in [
            generate(short, content_parts=parts),
            generate(expanded, content_parts=parts, features=None),
            generate(expanded, features=as_features(inputs, expanded)),
        ]:
            np.testing.assert_allclose(logprobs(answer), logprobs_of(expected), atol=1e-4)
    rounded = generate(expanded, features=as_features(inputs, expanded, torch.bfloat16))
    np.testing.assert_allclose(logprobs(rounded)[0], logprobs_of(expected)[0], atol=0.02)

    features = as_features(inputs, expanded)
    wrong_grid = as_features(dict(inputs, image_grid_thw=torch.tensor([[1, 4, 4]])), expanded)
    for answer, cause in [
        (generate(short, features=features), "not at offset"),
        (generate(expanded, features=wrong_grid), "pixel_values must be"),
        (generate(expanded, features=features | {"kwargs_data": None}), "content_parts instead"),
        (generate(expanded[:-20], content_parts=parts), "its images need 45"),
        (generate(short, content_parts=parts * 2), "1 times, for 2 images"),
    ]:
        assert answer.status_code == 400 and cause in answer.text


@pytest.mark.parametrize(
    ("content", "extra", "cause"),
    [
        ([image_url_part(file_of(FIRST)[:-900])], {}, "Image 0 of message 0 .* cut off"),
        ([image_url_part(FIRST), image_url_part(b"text")], {}, "Image 1 of .* not a JPEG"),
        ([image_url_part(Image.new("1", (500, 500)))], {}, "too many pixels"),
        ([image_url_part(Image.new("1", (400, 400)))] * 5, {}, "640,000 pixels in all"),
        ([image_url_part(picture(8, 8))] * 9, {}, "9 images, and the limit is 8"),
        ([image_url_part(picture(64, 64))] * 7, {}, "maximum context length"),
        ([image_url_part(FIRST), text("a <|image_pad|>")], {}, "text of message 0 holds"),
        ([image_url_part(FIRST)], {"truncate_prompt_tokens": 30}, "cut through an image"),
        ([image_url_part(FIRST)], {"mm_processor_kwargs": {"size": 3}}, "mm_processor_kwargs"),
        ([image_url_part(FIRST)], {"mm_processor_kwargs": {"min_pixels": 10**7}}, "image-tokens"),
        ([{"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/a"}}], {}, "not name"),
        ([{"type": "input_image", "file_id": "file-1"}], {}, "stores no files"),
        ([{"text": "What?", "image": data_url(FIRST)}], {}, "both text and an image"),
        ([text("What?")], {"image_data": data_url(FIRST)}, "as an image_url part"),
        ([{"type": "input_audio", "input_audio": {}}], {}, "Audio and video are not supported"),
        ([{"type": "video_url", "video_url": {}}], {}, "Audio and video are not supported"),
        ([{"type": "image_embeds", "image_embeds": ""}], {}, "Embeddings are not taken"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_served_is_a_400_with_the_cause(server, content, extra, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        chat(server, "tower", user(*content), **extra)


def test_ollamas_images_are_refused_and_not_left_out(server):
    with pytest.raises(openai.BadRequestError, match="`images` of message 0"):
        chat(server, "base", [{"role": "user", "content": "What?", "images": ["QUJD"]}])


def test_truncation_may_drop_a_whole_image_and_text_alone_may_hold_a_placeholder(server):
    later = [image_url_part(SECOND), text("Which?")]
    alone = chat(server, "base", user(*later)).usage.prompt_tokens
    both = user(image_url_part(FIRST), text("and" * 9), *later)
    cut = chat(server, "base", both, truncate_prompt_tokens=alone)
    assert cut.prompt_token_ids.count(IMAGE_TOKEN) == 45
    assert chat(server, "base", user(text("What is <|image_pad|>?"))).usage.completion_tokens == 4


def test_the_front_end_has_not_loaded_torch(server):
    chat(server, "own", user(image_url_part(FIRST)))
    libraries = [each.path for each in psutil.Process(server.process.pid).memory_maps()]
    assert any("PIL" in path for path in libraries)
    assert not any("libtorch" in path for path in libraries)


def test_check_shows_the_server_a_picture(server, files, capsys):
    def check(folder, name):
        arguments = [files.base, files.adapters[folder], "--url", server.url, "--model", name]
        main(["check", *map(str, arguments), "--json", "--dtype", "float32"])
        return json.loads(capsys.readouterr().out)

    report = check("limited", "limited")
    assert report["verdict"] == "ok", report
    assert report["image_gaps"]["peft"] < 1e-4 < 0.01 < report["image_gaps"]["without_tower"]
    assert "the adapter's settings give" in check("limited", "tower")["summary"]


@pytest.mark.slow
def test_run_batch_and_the_router_carry_images(server, files, tmp_path):
    messages = user(image_url_part(picture(250, 250)), text("What?"))
    expected = logprobs_of(chat(server, "own", messages))
    with healthy_router("--replica", server.url) as router:
        np.testing.assert_allclose(logprobs_of(chat(router, "own", messages)), expected, atol=1e-4)

    body = {"model": "own", "messages": messages, "logprobs": True, **GREEDY, **EXTRAS}
    broken = body | {"messages": user(image_url_part(b"text"))}
    lines = [
        {"custom_id": str(index), "method": "POST", "url": "/v1/chat/completions", "body": each}
        for index, each in enumerate([body, broken])
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    arguments = [files.base, "-i", "in.jsonl", "-o", "out.jsonl", *lora_modules(files.adapters)]
    subprocess.run([sys.executable, "-m", "manylora", "run-batch", *arguments], cwd=tmp_path)
    good, bad = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    entries = good["response"]["body"]["choices"][0]["logprobs"]["content"]
    np.testing.assert_allclose([entry["logprob"] for entry in entries], expected, atol=1e-4)
    assert "not a JPEG" in json.dumps(bad)
