"""Embedders and rerankers that take images, as sentence-transformers saves and runs them.

Gemma 3 stands in for Qwen3-VL, whose processor cannot be built without torchvision.
"""

import numpy as np
import pytest
import sentence_transformers as st
import torch
from peft import LoraConfig
from sentence_transformers.base.modules import Transformer
from sentence_transformers.cross_encoder.modules import LogitScore
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer

from manylora import LLM, LoRARequest
from tests.support.check import check
from tests.support.pictures import image_url_part, picture, text
from tests.support.server import lora_modules, serve
from tests.support.vision import VISION_FAMILIES, save_vision_model

FIRST = picture(72, 40, seed=1)
SECOND = picture(30, 50, seed=2)
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{{ 'MARKER' if part.type == 'image' else part.text }}{% endfor %};{% endfor %} So:"
)
SIZES = {"device": "cpu", "max_model_len": 256}


@pytest.fixture(scope="module", params=["gemma3"])
def checkpoint(request, tmp_path_factory):
    """Its tokenizer ends each text with a token, which a processor adds after the template."""
    folder = save_vision_model(request.param, tmp_path_factory.mktemp("checkpoint"))
    family = VISION_FAMILIES[request.param]
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["yes", "no"])
    ending = [("</s>", tokenizer.eos_token_id)]
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing("$A </s>", None, ending)
    tokenizer.chat_template = TEMPLATE.replace("MARKER", family.markup.placeholder)
    tokenizer.model_max_length = 256
    tokenizer.save_pretrained(folder)
    return folder


def saved_with_adapter(untrained, root):
    untrained.prompts = {"a": "See."}
    untrained.default_prompt_name = "a"
    untrained.save(str(root / "base"))
    model = type(untrained)(str(root / "base"))
    torch.manual_seed(1)
    targets = ["q_proj", "v_proj", "fc1", "linear_fc1"]
    model.add_adapter(LoraConfig(r=4, target_modules=targets, init_lora_weights=False))
    model.save(str(root / "adapter"))
    return model, {"lora_request": LoRARequest("a", 1, str(root / "adapter")), "use_tqdm": False}


def assert_checked(root, *flags):
    report = check(root / "base", root / "adapter", *flags)
    assert report["verdict"] == "ok", report
    assert report["image_gaps"]["peft"] < 1e-4 < report["image_gaps"]["without_tower"]


@pytest.fixture(params=["engine", pytest.param("server", marks=pytest.mark.slow)])
def checked(request):
    def run(root):
        if request.param == "engine":
            return assert_checked(root)
        modules = lora_modules({"adapter": root / "adapter"})
        with serve(root / "base", "--device", "cpu", *modules) as server:
            assert_checked(root, "--url", server.url)

    return run


def test_an_embedder(checkpoint, checked, tmp_path):
    model, options = saved_with_adapter(st.SentenceTransformer(str(checkpoint)), tmp_path)
    long = "A long text. " * 30
    inputs = [
        {"image": FIRST, "text": "A cat"},
        SECOND,
        "A dog",
        {"image": FIRST, "text": long},
        long,
    ]
    expected = np.array([model.encode(each) for each in inputs])
    prompts = [
        {"prompt": "A cat", "multi_modal_data": {"image": FIRST}},
        {"prompt": "", "multi_modal_data": {"image": SECOND}},
        "A dog",
        {"prompt": long, "multi_modal_data": {"image": FIRST}},
        long,
    ]
    cut = {"truncate_prompt_tokens": -1}
    with LLM(tmp_path / "base", **SIZES) as llm:
        results = llm.embed(prompts, tokenization_kwargs=cut, **options)
        [from_base] = llm.embed(prompts[0], use_tqdm=False)
    np.testing.assert_allclose([each.outputs.data for each in results], expected, atol=1e-4)
    assert np.abs(from_base.outputs.data - expected[0]).max() > 0.01
    checked(tmp_path)


def test_a_reranker(checkpoint, checked, tmp_path):
    transformer = Transformer(str(checkpoint), transformer_task="any-to-any")
    yes, no = transformer.tokenizer.convert_tokens_to_ids(["yes", "no"])
    modules = [transformer, LogitScore(true_token_id=yes, false_token_id=no)]
    model, options = saved_with_adapter(st.CrossEncoder(modules=modules), tmp_path)
    inputs = [{"image": FIRST, "text": "A cat"}, SECOND, "A dog"]
    expected = [model.predict(("Find", each)) for each in inputs]
    documents = [
        {"content": [image_url_part(FIRST), text("A cat")]},
        {"content": [image_url_part(SECOND)]},
        "A dog",
    ]
    with LLM(tmp_path / "base", **SIZES) as llm:
        results = llm.score("Find", documents, **options)
        from_base = llm.score("Find", documents, use_tqdm=False)
    assert [each.outputs.score for each in results] == pytest.approx(expected, abs=1e-4)
    assert [each.outputs.score for each in from_base] != pytest.approx(expected, abs=0.005)
    checked(tmp_path)
