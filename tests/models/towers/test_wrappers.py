"""Models that put a tower which is not served beside a known decoder: their text is served."""

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model

from tests.support.engine import Driver, random_prompt
from tests.support.families import FAMILIES
from tests.support.marks import quick
from tests.support.tiny import perturb

_SIZES = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_VISION = _SIZES | {"image_size": 16, "patch_size": 8}
_CLIP = {"vision_config": _VISION | {"model_type": "clip_vision_model"}}
_WHISPER = {"d_model": 16, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 16}
WRAPPERS = {
    "llava": ("llama", _CLIP),
    "llava_next": ("mistral", _CLIP),
    "llava_onevision": ("qwen2", _CLIP),
    "vipllava": ("llama", _CLIP),
    "internvl": ("qwen3", {"vision_config": _VISION}),
    "idefics2": ("mistral", {"vision_config": _VISION, "perceiver_config": {"hidden_size": 64}}),
    "qwen2_audio": ("qwen2", {"audio_config": _WHISPER}),
    "voxtral": ("llama", {"audio_config": _SIZES}),
}


@pytest.mark.parametrize("model_type", quick(WRAPPERS, "llava"))
def test_text_matches_peft(model_type, tmp_path):
    decoder, others = WRAPPERS[model_type]
    text = FAMILIES[decoder].settings | {"model_type": decoder}
    config = transformers.AutoConfig.for_model(model_type, text_config=text, **others)
    auto_class = transformers.AutoModelForImageTextToText
    if "audio_config" in others:
        auto_class = transformers.AutoModelForSeq2SeqLM
    torch.manual_seed(0)
    model = auto_class.from_config(config).eval()
    model.save_pretrained(tmp_path / "base")
    model = get_peft_model(model, LoraConfig(target_modules="all-linear")).eval()
    perturb(model)
    model.save_pretrained(tmp_path / "adapter")

    with Driver(tmp_path / "base", device="cpu") as driver:
        assert driver.engine.info.images is None
        work = [(random_prompt(21, 1), driver.load(tmp_path / "adapter"))]
        [answer] = driver.generate(work, prompt_logprobs=0)
    assert answer.largest_gap(model) < 1e-4
    with model.disable_adapter():
        assert answer.gap(model) > 0.02
