"""What an adapter's own files change, and what they share with the base."""

import base64
import gc
import json
import weakref

import pytest
from transformers import AutoTokenizer
from transformers.utils.import_utils import is_mistral_common_available

from manylora.errors import AdapterError, ConfigError
from manylora.text.profile import TextProfiles
from tests.support.tiny import CHAT_TEMPLATE, byte_tokenizer


@pytest.fixture
def profiles(tiny_llama):
    return TextProfiles(tiny_llama, tiny_llama, chat_template="{{ 'the flag' }}")


@pytest.fixture
def saved(tmp_path):
    def saved(tokenizer):
        tokenizer.save_pretrained(tmp_path)
        return {path.name: path.read_bytes() for path in tmp_path.iterdir()}

    return saved


def test_a_copied_tokenizer_costs_nothing_and_leaves_the_flags_template(profiles, saved):
    assert profiles.for_adapter("copy", saved(byte_tokenizer())) is profiles.base
    assert profiles.for_adapter(
        "stray", {"added_tokens.json": b'{"</s>": 2}'}
    ).tokenizer.vocabulary is (profiles.base.tokenizer.vocabulary)
    assert profiles.base.tokenizer.chat_template == "{{ 'the flag' }}"


def test_other_settings_share_the_bases_vocabulary(profiles, saved):
    tokenizer = byte_tokenizer()
    tokenizer.eos_token = "<pad>"
    profile = profiles.for_adapter("eos", saved(tokenizer))
    assert profile.tokenizer.vocabulary is profiles.base.tokenizer.vocabulary
    assert (profile.eos_token_ids, profile.own_templates) == ({0, 2}, False)


def test_equal_tokenizers_are_kept_once_and_freed_with_the_last_adapter(profiles, saved):
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["<new>"])
    files = saved(tokenizer)
    first = profiles.for_adapter("first", files)
    second = profiles.for_adapter("second", files | {"chat_template.jinja": b"{{ 2 }}"})
    assert first.tokenizer.hf is second.tokenizer.hf
    assert (second.own_templates, second.tokenizer.chat_template) == (True, "{{ 2 }}")
    assert first.tokenizer.encode(["<new>"]) == [[259]] != profiles.base.tokenizer.encode(["<new>"])
    vocabulary = weakref.ref(first.tokenizer.vocabulary)
    del first, second
    gc.collect()
    assert vocabulary() is None


def test_older_files_apply_on_top_of_the_bases_tokenizer(profiles):
    files = {
        "added_tokens.json": b'\xef\xbb\xbf{"<b>": 260, "<a>": 259}',
        "special_tokens_map.json": b'{"eos_token": {"content": "<b>"}}',
    }
    profile = profiles.for_adapter("old", files)
    assert (profile.tokenizer.encode(["<a><b>"]), profile.eos_token_ids) == ([[259, 260]], {2, 260})


def test_an_adapter_cannot_name_code_or_other_files(profiles, saved, tmp_path):
    files = saved(byte_tokenizer())
    settings = json.loads(files["tokenizer_config.json"]) | {
        "auto_map": {"AutoTokenizer": ["code.Tokenizer", None]},
        "tokenizer_file": str(tmp_path / "chat_template.jinja"),
    }
    profile = profiles.for_adapter(
        "odd", files | {"tokenizer_config.json": json.dumps(settings).encode()}
    )
    assert profile.tokenizer.vocabulary is profiles.base.tokenizer.vocabulary


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"tokenizer.json": b'{"model'}, "cannot be read"),
        ({"tokenizer_config.json": b"[]"}, "tokenizer_config.json"),
        ({"added_tokens.json": b'{"<a>": 300}'}, "the id 300"),
        ({"generation_config.json": b'{"eos_token_id": "two"}'}, "eos_token_id"),
        ({"generation_config.json": b'{"temperature": "hot"}'}, "temperature"),
        (
            {"modules.json": b"[]", "sentence_bert_config.json": b'{"max_seq_length": -1}'},
            "maximum length",
        ),
    ],
)
def test_damaged_files_refuse_the_adapter(profiles, files, cause):
    with pytest.raises(AdapterError, match=cause):
        profiles.for_adapter("bad", files)


def test_sampling_defaults_come_from_the_base_then_the_adapter_then_the_flags(tmp_path):
    (tmp_path / "generation_config.json").write_text(
        '{"temperature": 0.6, "top_p": 0.9, "top_k": 5}'
    )
    own = {"generation_config.json": b'{"top_p": 0.5, "top_k": 6, "eos_token_id": [7, 8]}'}
    profile = TextProfiles(tmp_path, None, generation_overrides={"top_k": 7}).for_adapter(
        "own", own
    )
    assert (profile.sampling_defaults, profile.eos_token_ids) == (
        {"temperature": 0.6, "top_p": 0.5, "top_k": 7},
        {7, 8},
    )
    assert (
        TextProfiles(tmp_path, None, generation_config="vllm")
        .for_adapter("own", own)
        .sampling_defaults
        == {}
    )
    with pytest.raises(ConfigError, match="generation_config"):
        TextProfiles(tmp_path, None, generation_config="elsewhere")
    with pytest.raises(ConfigError, match="cannot set temprature"):
        TextProfiles(tmp_path, None, generation_overrides={"temprature": 1})


def test_a_base_without_a_tokenizer_says_what_to_do(tmp_path, tiny_llama):
    with pytest.raises(ConfigError, match="--skip-tokenizer-init"):
        TextProfiles(tmp_path, tmp_path)
    assert TextProfiles(tmp_path, tiny_llama).base.tokenizer.chat_template == CHAT_TEMPLATE


@pytest.mark.parametrize("model_type", ["mistral", "mistral3", "ministral3", "mixtral"])
@pytest.mark.parametrize(
    "declared", ["LlamaTokenizer", "TokenizersBackend", "MistralCommonBackend"]
)
def test_mistrals_folders_open_though_mistral_common_is_installed(tmp_path, model_type, declared):
    """They hold a tekken.json beside their tokenizer.json."""
    tokenizer = byte_tokenizer()
    tokenizer.save_pretrained(tmp_path)
    settings = json.loads((tmp_path / "tokenizer_config.json").read_text())
    tekken = {
        "config": {
            "pattern": r"\S+|\s+",
            "num_vocab_tokens": 256,
            "default_vocab_size": 356,
            "default_num_special_tokens": 100,
            "version": "v7",
        },
        "vocab": [
            {
                "rank": byte,
                "token_bytes": base64.b64encode(bytes([byte])).decode(),
                "token_str": None,
            }
            for byte in range(256)
        ],
    }
    files = {
        "config.json": {"model_type": model_type},
        "tokenizer_config.json": settings | {"tokenizer_class": declared},
        "tekken.json": tekken,
    }
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    if is_mistral_common_available():  # transformers passes over an old release of it
        assert type(AutoTokenizer.from_pretrained(tmp_path)).__name__ == "MistralCommonBackend"

    profiles = TextProfiles(tmp_path, tmp_path)
    assert profiles.base.tokenizer.encode(["a é"]) == [tokenizer.encode("a é")]
    assert profiles.base.tokenizer.chat_template == CHAT_TEMPLATE
    tokenizer.add_tokens(["<new>"])
    own = {
        "tokenizer.json": tokenizer.backend_tokenizer.to_str().encode(),
        "tekken.json": (tmp_path / "tekken.json").read_bytes(),
    }
    assert profiles.for_adapter("own", own).tokenizer.encode(["a<new>"]) == [
        tokenizer.encode("a<new>")
    ]
