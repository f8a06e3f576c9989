import argparse
import dataclasses
import importlib
import pickle
import runpy

import numpy as np
import pytest
import torch

import manylora
from manylora import (
    AsyncEngineArgs,
    ConfigError,
    EngineArgs,
    LoRARequest,
    RequestError,
    SamplingParams,
)
from manylora.config.flags import parse_size
from manylora.config.parser import FlexibleArgumentParser


def parse(line, parser_class=FlexibleArgumentParser):
    parser = AsyncEngineArgs.add_cli_args(parser_class())
    return AsyncEngineArgs.from_cli_args(
        parser.parse_args(["--model", "m", *line.split()])
    ).resolved()


@pytest.mark.parametrize("parser_class", [argparse.ArgumentParser, FlexibleArgumentParser])
def test_flags_in_both_spellings_reach_the_engine(parser_class):
    line = (
        "--max_model_len 4K --no-enable-prefix-caching --enforce_eager -tp 2 "
        "--adapter-memory=2GiB --dtype half"
    )
    config = parse(f'{line} --hf-overrides {{"a":1}} --task embed', parser_class).engine_config(
        "folder"
    )
    assert (config.max_model_len, config.enable_prefix_caching, config.enforce_eager) == (
        4096,
        False,
        True,
    )
    assert (config.tensor_parallel_size, config.adapter_memory, config.dtype) == (
        2,
        2**31,
        "float16",
    )
    assert (config.hf_overrides, config.runner, config.convert) == ({"a": 1}, "pooling", "embed")


def test_needless_flags_cost_one_line(caplog):
    parse(
        "--enable-lora --max-loras 2 --max_lora_rank 128 --fully-sharded-loras --swap-space 4 "
        "--kv-cache-dtype auto"
    )
    [line] = caplog.messages
    assert line.endswith("enable_lora, fully_sharded_loras, max_lora_rank, max_loras, swap_space.")


@pytest.mark.parametrize("flag", ["--cpu-offload-gb 4", "--lora-target-modules qkv_proj o_proj"])
def test_flags_that_would_change_results_are_refused_by_name(flag):
    with pytest.raises(ConfigError, match=flag.split()[0]):
        parse(flag)


def test_a_config_file_and_dotted_keys(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(
        "max_num_seqs: 3\nseed: 1\nenable-prefix-caching: false\nserved-model-name: [x, "
        "y]\nrevision:\n"
    )
    args = parse(f"--seed 2 --config {path} --hf_overrides.rope.factor_x 2.5 --hf-overrides.name=n")
    assert (args.max_num_seqs, args.seed, args.enable_prefix_caching) == (3, 2, False)
    assert (args.served_model_name, args.hf_overrides) == (
        ["x", "y"],
        {"rope": {"factor_x": 2.5}, "name": "n"},
    )
    assert parse(f"--served-model-name z --config {path}").served_model_name == ["z"]


def test_a_config_file_means_what_the_same_flags_would(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(
        "revision: 0123456\nserved-model-name: 1.10\nserved_model_name: [1_000]\nmax-model-len: "
        "32_768\n"
        "hf-overrides: {rms_norm_eps: 1e-5, name: '1e5'}\nno-enable-prefix-caching: false\n"
    )
    args = parse(f"--config {path}")
    assert (args.revision, args.served_model_name, args.max_model_len) == (
        "0123456",
        ["1.10", "1_000"],
        32768,
    )
    assert (args.hf_overrides, args.enable_prefix_caching) == (
        {"rms_norm_eps": 1e-5, "name": "1e5"},
        True,
    )


def test_typed_flags_win_in_any_spelling_and_text_stays_text(tmp_path):
    path = tmp_path / "config.yaml"
    path.write_text(
        "served-model-name: no\ntensor-parallel-size: 4\nenforce_eager: true\nhf-overrides.a: 1\n"
    )
    args = parse(f"-tp 2 --no-enforce-eager --config {path}")
    assert (args.served_model_name, args.tensor_parallel_size, args.enforce_eager) == (
        ["no"],
        2,
        False,
    )
    assert args.hf_overrides == {"a": 1}


def test_dotted_keys_on_short_flags_and_lists():
    args = parse("-cc.mode=0 --hf-overrides.architectures+ A,B --hf-overrides.architectures+=C")
    assert (args.hf_overrides, args.compilation_config) == (
        {"architectures": ["A", "B", "C"]},
        '{"mode": 0}',
    )


def test_other_dtypes_may_repeat_the_models():
    assert parse("--dtype half --lora-dtype float16 --kv-cache-dtype float16").dtype == "float16"
    with pytest.raises(ConfigError, match="--lora-dtype"):
        parse("--dtype bfloat16 --lora-dtype float16")


@pytest.mark.parametrize("text", ["api-key:", "api_key: []"])
def test_a_blank_key_in_a_config_file_does_not_open_the_server(tmp_path, text, capsys):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(SystemExit):
        parse(f"--config {tmp_path / 'config.yaml'}")
    assert "empty api-key" in capsys.readouterr().err


@pytest.mark.parametrize(
    "text", ["- a list", "a: [", "max-num-seqs: many", "no-such-flag: 1", "adapter-memory: lots"]
)
def test_a_bad_config_file_is_a_usage_error(tmp_path, text, capsys):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(SystemExit):
        parse(f"--config {tmp_path / 'config.yaml'}")
    assert "error:" in capsys.readouterr().err


def test_sizes():
    sizes = ["12", "4k", "4K", "2GB", "2GiB", "1.5 mib", "0"]
    assert list(map(parse_size, sizes)) == [12, 4000, 4096, 2 * 10**9, 2**31, 3 * 2**19, 0]


def test_settings_may_change_until_the_engine_is_built(monkeypatch):
    monkeypatch.setenv("VLLM_LORA_RESOLVER_CACHE_DIR", "/adapters")
    args = EngineArgs(model="m", dtype=torch.bfloat16, host_adapter_memory="1MiB")
    assert args.max_loras is None
    args.max_loras, args.max_num_seqs = 8, 5
    done = dataclasses.replace(args, seed=3).resolved()
    assert (done.dtype, done.host_adapter_memory, done.max_num_seqs, done.seed) == (
        "bfloat16",
        2**20,
        5,
        3,
    )
    assert done.adapter_source == ["/adapters"]
    with pytest.raises(ConfigError, match="Did you mean max_model_len"):
        args.max_modle_len = 3
    args.cpu_offload_gb = 4
    with pytest.raises(ConfigError, match="cpu_offload_gb"):
        args.resolved()


@pytest.mark.parametrize(
    "settings",
    [
        {"max_num_seqs": "8"},
        {"max_num_seqs": 0},
        {"adapter_memory": "-1"},
        {"hf_overrides": len},
        {"dtype": "int4"},
        {"logprobs_mode": "processed"},
        {"return_sampling_mask": True},
        {"limit_mm_per_prompt": {"images": 4}},
        {"limit_mm_per_prompt": "image=-1"},
        {"media_io_kwargs": {"image": {}}},
        {"enable_mm_embeds": True},
        {"default_mm_loras": {"image": "a"}},
    ],
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(ConfigError, match=next(iter(settings))):
        EngineArgs("m", **settings).resolved()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n", 0),
        ("temperature", float("inf")),
        ("top_p", 0),
        ("min_p", float("nan")),
        ("top_k", 1.5),
        ("repetition_penalty", 0),
        ("presence_penalty", "1"),
        ("seed", 2**64),
        ("min_tokens", 17),
        ("stop", [""]),
        ("logit_bias", {1: float("-inf")}),
        ("allowed_token_ids", []),
        ("extra_args", {"x": 1}),
        ("n", True),
        ("max_tokens", np.int64(0)),
        ("stop", b"x"),
        ("bad_words", ["\ud800"]),
    ],
)
def test_a_bad_sampling_value_is_named(name, value):
    with pytest.raises(RequestError) as caught:
        SamplingParams(**{name: value})
    assert caught.value.param == name


def test_sampling_params_take_numpys_numbers_and_are_checked_again_after_a_change():
    params = SamplingParams(
        seed=np.int64(3), top_p=np.float32(0.5), temperature=0, allowed_token_ids=range(4)
    )
    assert pickle.loads(pickle.dumps(params)) == params
    params.top_p = 2
    with pytest.raises(RequestError, match="top_p is 2; use a number above 0 and at most 1"):
        params.check()


def test_an_engines_config_cannot_change():
    config = EngineArgs("m", max_num_seqs=np.int64(3)).resolved().engine_config("m")
    with pytest.raises(AttributeError):
        config.max_num_seqs = 4
    assert pickle.loads(pickle.dumps(config)).max_num_seqs == 3


def test_a_lora_request_checks_its_id_and_then_its_path():
    with pytest.raises(RequestError, match="lora_int_id"):
        LoRARequest("a", 0)
    with pytest.raises(RequestError, match="lora_path"):
        LoRARequest("a", 1)


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("lora.request", "LoRARequest"),
        ("engine.arg_utils", "AsyncEngineArgs"),
        ("engine.async_llm_engine", "AsyncLLMEngine"),
        ("v1.engine.async_llm", "AsyncLLM"),
        ("sampling_params", "RequestOutputKind"),
        ("entrypoints.llm", "LLM"),
        ("inputs", "TokensPrompt"),
        ("model_executor.models", "ModelRegistry"),
    ],
)
def test_vllms_import_paths(path, name):
    assert getattr(importlib.import_module(f"manylora.{path}"), name) is getattr(manylora, name)


def test_public_names_resolve_and_others_do_not():
    from manylora.utils import FlexibleArgumentParser as Found

    assert Found is FlexibleArgumentParser
    assert all(getattr(manylora, name) for name in manylora.__all__)
    with pytest.raises(ImportError):
        from manylora.lora.request import Missing  # noqa: F401
    with pytest.raises(ImportError):
        from manylora.lora.request import LLM  # noqa: F401
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("manylora.lora.layers")


def test_the_api_server_module_runs_serve(monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["api_server", "--help"])
    with pytest.raises(SystemExit):
        runpy.run_module("manylora.entrypoints.openai.api_server", run_name="__main__")
    assert "--lora-modules" in capsys.readouterr().out


@pytest.mark.parametrize(
    "limit", ['{"image": 4}', {"image": {"count": 4, "width": 512}}, "image=4, video=0"]
)
def test_vllms_limits_on_images_are_read_in_each_form(limit):
    assert EngineArgs("m", limit_mm_per_prompt=limit).resolved().limit_mm_per_prompt["image"] == 4
