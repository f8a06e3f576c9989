"""Which settings an adapter's images get, and which files its digest covers."""

import json
from pathlib import Path

import numpy as np
import pytest

from manylora.errors import AdapterError, ConfigError, RequestError
from manylora.images.cache import ImageCache
from manylora.images.limit import SizeLimit
from manylora.images.pipeline import TowerInput
from manylora.images.profile import ImageProfiles
from manylora.sources import DiskCache, fetch_adapter, fetch_model, identify
from manylora.sources.fetch import read_processor_files
from manylora.sources.fingerprint import base_fingerprint
from manylora.sources.hub import unfetched_image_files
from manylora.sources.layout import IMAGE_FILES
from tests.support.folders import adapter_contents, files_in, write
from tests.support.hub import go_offline, hub  # noqa: F401
from tests.support.s3 import s3_server  # noqa: F401

BASE = {
    "image_processor_type": "Qwen2VLImageProcessorFast",
    "size": {"shortest_edge": 65536, "longest_edge": 16777216},
    "patch_size": 16,
    "do_convert_rgb": None,
}


def files(**contents):
    return {f"{name}.json": json.dumps(content).encode() for name, content in contents.items()}


def profiles(**keywords):
    return ImageProfiles("qwen3_5", {}, files(preprocessor_config=BASE), {}, **keywords)


def test_an_adapters_own_settings_win_but_a_copy_of_the_bases_does_not():
    served = profiles(engine_keywords={"max_pixels": 500_000})
    assert served.base.processor.max_pixels == 500_000
    nested = files(processor_config={"image_processor": BASE}, preprocessor_config={"size": 1})
    assert served.for_adapter("a", nested) == served.for_adapter("a", {}) == served.base
    own = served.for_adapter("a", files(preprocessor_config=BASE | {"max_pixels": 200_000}))
    assert (own.processor.min_pixels, own.processor.max_pixels) == (65536, 200_000)
    assert own.processor_with({"images_kwargs": {"max_pixels": 9}, "fps": 2}).max_pixels == 9
    assert served.for_adapter("a", {}, {"max_pixels": 7}).processor.max_pixels == 7


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (BASE | {"patch_size": 14}, "patch_size is 14, but the base's vision tower needs 16"),
        (BASE | {"image_std": [0, 0, 0]}, "image_std"),
        (BASE | {"size": 224}, "size must be an object"),
        ({"image_processor_type": "CLIPImageProcessor"}, "another family's"),
        ([1], "does not hold a JSON object"),
    ],
)
def test_processor_files_that_cannot_apply_stop_images_only(settings, cause):
    profile = profiles().for_adapter("a", files(preprocessor_config=settings))
    with pytest.raises(RequestError, match=cause):
        profile.processor_with(None)


def test_unknown_keywords_are_refused():
    with pytest.raises(ConfigError, match=r"no 'max_pixel'; this model takes .*max_pixels"):
        profiles(engine_keywords={"max_pixel": 1})
    for keywords in [{"merge_size": 1}, {"max_pixels": "many"}, {"image_token": "a"}, [1]]:
        with pytest.raises(RequestError, match="mm_processor_kwargs cannot be used"):
            profiles().base.processor_with(keywords)


def test_a_base_without_processor_files_takes_images_only_with_an_adapter_that_has_them():
    bare = ImageProfiles("qwen3_5", {}, {}, {})
    with pytest.raises(RequestError, match=r"has no preprocessor_config\.json"):
        bare.base.processor_with(None)
    assert bare.for_adapter("a", files(preprocessor_config=BASE)).processor.patch_size == 16


def test_a_size_limit_is_read_as_editors_save_it_or_refused_with_the_cause():
    def limit(data):
        return profiles().for_adapter("a", {"image_limit.json": data}).limit

    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        assert limit('{"max_width": 512}\r\n'.encode(encoding)) == SizeLimit(max_width=512)
    for data in [b"", b"512", b'{"max_side": 5}', b'{"max_width": 0}', b'{"max_width": 5,}']:
        with pytest.raises(AdapterError, match=r"image_limit\.json of adapter 'a'.*max_width"):
            limit(data)


@pytest.mark.parametrize(
    ("limit", "size", "expected"),
    [
        (SizeLimit(max_width=512), (1024, 767), [(512, 384)]),
        (SizeLimit(max_width=512), (500, 2000), []),
        (SizeLimit(max_width=512, max_height=512), (600, 2000), [(154, 512)]),
        (SizeLimit(max_pixels=768**2), (1024, 768), [(886, 665)]),
        (SizeLimit(max_width=10), (5000, 1), [(10, 1)]),
    ],
)
def test_a_size_limit_only_shrinks(limit, size, expected):
    assert [step.size for step in limit.steps(size)] == expected


def test_image_files_are_in_an_adapters_digest_but_not_in_a_bases_fingerprint(tmp_path):
    adapter = write(tmp_path / "adapter", adapter_contents())
    base = write(tmp_path / "base", {"config.json": "{}", "model.safetensors": "weights"})
    digests = {identify("a", adapter).digest}
    fingerprints = {base_fingerprint(base)}
    for name in (*IMAGE_FILES, "video_preprocessor_config.json"):
        for folder in (adapter, base):
            (folder / name).write_text("{}")
        digests.add(identify("a", adapter).digest)
        fingerprints.add(base_fingerprint(base))
    assert (len(digests), len(fingerprints)) == (1 + len(IMAGE_FILES), 1)


def test_an_adapter_that_was_downloaded_without_them_still_opens_offline(hub, go_offline):
    own = {"preprocessor_config.json": "{}"}
    hub.push("org/base", {"config.json": "{}", "model.safetensors": "weights"} | own)
    hub.push("org/a", adapter_contents() | own)
    assert files_in(fetch_model("org/base")) > own.keys()
    folder = fetch_adapter("org/a")
    assert unfetched_image_files(folder) == []
    (folder / "preprocessor_config.json").unlink()
    go_offline()
    assert fetch_adapter("org/a") == folder
    assert unfetched_image_files(Path(folder)) == list(own)


def test_the_cache_keeps_the_most_recently_used_that_fit():
    inputs = [TowerInput(b"", {"pixel_values": np.zeros(10, np.uint8)})]
    cache = ImageCache(25)
    cache.put("a", inputs)
    cache.put("b", inputs)
    assert cache.get("a") is inputs
    cache.put("c", inputs)
    assert [key for key in "abc" if cache.get(key)] == ["a", "c"]


def test_a_base_in_s3_keeps_its_cached_download_and_gets_its_processor_files(s3_server, tmp_path):
    def put(name):
        s3_server.put_object(Bucket="vision", Key=f"base/{name}", Body=b"{}")

    s3_server.create_bucket(Bucket="vision")
    put("config.json")
    put("model.safetensors")
    cache = DiskCache(tmp_path)
    folder = fetch_model("s3://vision/base", cache=cache)
    put("preprocessor_config.json")
    assert fetch_model("s3://vision/base", cache=cache) == folder
    found = read_processor_files("s3://vision/base", folder, cache)
    assert found == {"preprocessor_config.json": b"{}"}
