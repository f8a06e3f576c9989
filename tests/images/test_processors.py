"""Each family's pixels and placeholders, against transformers' processors."""

import ast
import functools
import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from manylora.errors import RequestError
from manylora.images.placeholders import expand_ids, expand_text, find_ranges
from manylora.images.profile import ImageProfiles
from tests.support.pictures import open_processor, picture
from tests.support.tiny import byte_tokenizer
from tests.support.vision import IMAGE_TOKEN, VISION_FAMILIES

CASES = [
    ("qwen3.5", {}),
    ("qwen2.5-vl", {"min_pixels": 900, "max_pixels": 2000}),
    ("qwen3-vl", {"size": {"shortest_edge": 64, "longest_edge": 30000}, "do_normalize": False}),
    ("gemma3", {"image_mean": 0.25, "image_std": 2.0}),
    ("gemma3", {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}),
    ("gemma4-small", {}),
    ("gemma4-small", {"max_soft_tokens": 140, "resample": 2}),
    ("mistral3", {}),
    ("mistral3", {"size": {"longest_edge": 100}}),
    ("smolvlm", {}),
    ("smolvlm", {"do_image_splitting": False}),
    ("smolvlm", {"size": {"longest_edge": 101}}),
    ("smolvlm", {"do_resize": False}),
]


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    """A family's files without its weights. Its tokenizer merges line breaks, as Gemma's does."""

    @functools.cache
    def make(name):
        family = VISION_FAMILIES[name]
        folder = tmp_path_factory.mktemp("processor")
        tokenizer = byte_tokenizer()
        markup = family.markup
        tokenizer.add_tokens([*markup.tokens.values(), *markup.unnamed], special_tokens=True)
        tokenizer.add_tokens(["\n" * count for count in range(2, 6)])
        tokenizer.save_pretrained(folder)
        files = {
            "config.json": {"model_type": family.model_type},
            "tokenizer_config.json": read(folder / "tokenizer_config.json") | markup.tokens,
            "preprocessor_config.json": family.image_processor,
            "processor_config.json": family.processor or {},
        }
        for file, content in files.items():
            (folder / file).write_text(json.dumps(content))
        return folder

    return make


def read(path):
    return json.loads(path.read_text())


def ours(folder, keywords=None):
    files = {path.name: path.read_bytes() for path in folder.glob("*processor_config.json")}
    profiles = ImageProfiles(read(folder / "config.json")["model_type"], {}, files, {})
    return profiles.base.processor_with(keywords)


def sizes(count):
    rng = random.Random(0)
    drawn = [(rng.randint(3, 140), rng.randint(3, 140)) for _ in range(count)]
    return [(24, 24), (48, 48), (12, 20), (140, 3), (3, 140), (5, 4), *drawn]


def finished(processor, arrays):
    """The pixels as the engine gives them to the tower."""
    pixels = arrays["pixel_values"]
    assert pixels.dtype == np.uint8
    scale, shift = map(np.array, processor.scale_and_shift())
    if "image_grid_thw" in arrays:
        colours = pixels.reshape(len(pixels), 3, -1) * scale[:, None] + shift[:, None]
    elif "image_position_ids" in arrays:
        colours = pixels.reshape(-1, 3) * scale + shift
    else:
        colours = pixels * scale[:, None, None] + shift[:, None, None]
    return colours.reshape(pixels.shape)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("name", "keywords"), CASES)
def test_pixels_and_tokens_are_those_of_transformers(folder_of, name, keywords):
    theirs = open_processor(folder_of(name))
    processor = ours(folder_of(name), keywords)
    prompt = f"a\n{processor.marker}\nb"
    for size in sizes(40):
        image = picture(*size)
        expected = theirs(text=[prompt], images=[image], return_tensors="np", **keywords)
        expansion = processor.expand(size)
        token_ids = theirs.tokenizer(expand_text(prompt, processor, [expansion]))["input_ids"]
        assert token_ids == expected["input_ids"][0].tolist(), size

        inputs = processor.prepare(image)
        pixels = np.concatenate([finished(processor, arrays) for arrays in inputs])
        assert pixels.shape == expected["pixel_values"].shape
        np.testing.assert_allclose(pixels, expected["pixel_values"], atol=1e-6, rtol=0)
        for key in inputs[0].keys() - {"pixel_values"}:
            np.testing.assert_array_equal(inputs[0][key], expected[key])

        [ranges] = find_ranges(token_ids, IMAGE_TOKEN, [expansion], cuts_left=True).values()
        assert len(ranges) == len(inputs)
        covered = [index for each in ranges for span in each for index in range(*span)]
        assert covered == [index for index, token in enumerate(token_ids) if token == IMAGE_TOKEN]


@pytest.mark.parametrize("name", ["qwen3.5", "gemma3", "gemma4-small", "mistral3", "smolvlm"])
def test_token_ids_expand_as_their_text_does(folder_of, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder_of(name))
    encode = functools.partial(tokenizer.encode, add_special_tokens=False)
    processor = ours(folder_of(name))
    expansions = [processor.expand(size) for size in [(30, 50), (64, 20), (9, 9)]]
    prompt = f"a\n{processor.marker}{processor.marker}\n\nb{processor.marker}"
    [placeholder] = encode(processor.placeholder)
    expanded = expand_ids(encode(prompt), placeholder, expansions, encode, tokenizer.decode)
    assert expanded == encode(expand_text(prompt, processor, expansions))


def test_the_unified_gemma_merges_patches_as_transformers_does(folder_of):
    """Its processor needs torchvision, so its one own step runs on Gemma 4's patches."""
    file = "models/gemma4_unified/image_processing_gemma4_unified.py"
    source = (Path(transformers.__file__).parent / file).read_text()
    [function] = [n for n in ast.parse(source).body if getattr(n, "name", "") == "patches_merge"]
    names = {"math": math, "torch": torch}
    exec(ast.unparse(function), names)
    small = open_processor(folder_of("gemma4-small")).image_processor
    processor = ours(folder_of("gemma4-unified"))
    for size in sizes(5):
        image = picture(*size)
        patches = small(images=[image], return_tensors="pt")
        count = int(patches["num_soft_tokens_per_image"][0])
        real = (patches[key][:, : 9 * count] for key in ("pixel_values", "image_position_ids"))
        pixels, positions = names["patches_merge"](*real, count)
        [arrays] = processor.prepare(image)
        assert processor.expand(size).num_features == count
        assert arrays["pixel_values"].shape[1] == 70
        np.testing.assert_allclose(finished(processor, arrays)[:, :count], pixels, atol=1e-6)
        np.testing.assert_array_equal(arrays["image_position_ids"][:, :count], positions)
        assert (arrays["image_position_ids"][:, count:] == -1).all()


@pytest.mark.parametrize("name", VISION_FAMILIES)
def test_a_single_pixel_or_line_is_served_or_refused_with_the_cause(folder_of, name):
    processor = ours(folder_of(name))
    for size in [(1, 1), (5000, 1), (1, 5000)]:
        if name.startswith("qwen") and size != (1, 1):
            with pytest.raises(RequestError, match="over 200 times as long"):
                processor.expand(size)
        else:
            assert processor.expand(size).num_features > 0
            assert processor.prepare(picture(*size))[0]["pixel_values"].size > 0


def test_truncation_may_drop_whole_images_but_cuts_none(folder_of):
    processor = ours(folder_of("qwen3.5"))
    expansions = [processor.expand(size) for size in [(16, 16), (16, 24)]]
    token_ids = [1, *[IMAGE_TOKEN] * 4, 2, *[IMAGE_TOKEN] * 6, 3]
    assert find_ranges(token_ids[5:], IMAGE_TOKEN, expansions, True) == {1: [((1, 7),)]}
    assert find_ranges(token_ids[:6], IMAGE_TOKEN, expansions, False) == {0: [((1, 5),)]}
    assert find_ranges(token_ids[-1:], IMAGE_TOKEN, expansions, True) == {}
    for kept, cuts_left in [(token_ids[2:], True), (token_ids[7:], True), (token_ids[:8], False)]:
        with pytest.raises(RequestError, match="cut through an image"):
            find_ranges(kept, IMAGE_TOKEN, expansions, cuts_left)


@pytest.mark.slow
def test_the_published_smolvlm_gets_the_inputs_of_its_processor():
    from manylora.sources import fetch_model

    folder = fetch_model("HuggingFaceTB/SmolVLM-256M-Instruct", weights=False)
    theirs = open_processor(folder)
    processor = ours(folder)
    for size in [(1024, 768), (300, 1900)]:
        image = picture(*size)
        expected = theirs(text=["a<image>b"], images=[image], return_tensors="np")
        prompt = expand_text("a<image>b", processor, [processor.expand(size)])
        assert theirs.tokenizer(prompt)["input_ids"] == expected["input_ids"][0].tolist()
        [arrays] = processor.prepare(image)
        np.testing.assert_allclose(finished(processor, arrays), expected["pixel_values"], atol=1e-6)
