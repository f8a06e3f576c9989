"""What trainers call, on a real server."""

import concurrent.futures
import contextlib
import gzip
import io
import json
import os
import shutil
import tarfile

import pytest
from packaging.version import Version

from manylora import ConfigError, EngineArgs, __version__
from manylora.sources import identify
from tests.support.engine import random_prompt
from tests.support.rollouts import archive, processed_logits
from tests.support.server import healthy_router, serve, wait_until
from tests.support.training import policy, sampler  # noqa: F401

PROMPT = random_prompt(10, 2)


def generate(server, model, **sampling):
    settings = {"max_tokens": 5, "ignore_eos": True, "seed": 1, "output_kind": 2} | sampling
    return server.post(
        "/inference/v1/generate",
        model=model,
        token_ids=PROMPT,
        features=None,
        sampling_params=settings,
    )


def digest_of(response):
    assert response.status_code == 200, response.text
    return response.headers["x-manylora-adapter"].rpartition("@")[2]


def tokens_of(response):
    return response.json()["choices"][0]["token_ids"]


def test_tokens_in_and_out_with_logprobs_and_masks(sampler, policy):
    settings = {"temperature": 0.7, "top_k": 9, "top_p": 0.9}
    choices = generate(sampler, "a", n=2, logprobs=2, **settings).json()["choices"]
    assert [(each["index"], each["finish_reason"]) for each in choices] == [
        (0, "length"),
        (1, "length"),
    ]
    for choice in choices:
        wanted = processed_logits(policy, PROMPT + choice["token_ids"], 5, **settings).log_softmax(
            1
        )
        assert choice["sampling_mask"] == [
            row.isfinite().nonzero()[:, 0].tolist() for row in wanted
        ]
        for token, entry, row in zip(
            choice["token_ids"], choice["logprobs"]["content"], wanted, strict=True
        ):
            assert entry["token_id"] == entry["top_logprobs"][0]["token_id"] == token
            assert (
                max(
                    abs(top["logprob"] - row[top["token_id"]])
                    for top in [entry, *entry["top_logprobs"]]
                )
                < 1e-4
            )
    body = {"model": "a", "token_ids": PROMPT, "stream": True}
    events = sampler.post(
        "/inference/v1/generate", **body, sampling_params={"max_tokens": 5, "seed": 1, **settings}
    )
    chunks = [json.loads(event[6:])["choices"][0] for event in events.text.split("\n\n")[:-2]]
    assert [mask for chunk in chunks for mask in chunk["sampling_mask"]] == choices[0][
        "sampling_mask"
    ]
    assert sampler.post("/inference/v1/generate", token_ids=[10**6]).status_code == 400


def test_the_version_is_the_level_of_vllms_api_with_our_own_beside_it(sampler):
    answer = sampler.http.get("/version").json()
    assert Version(answer["version"]) >= Version("0.28.0")  # below this, TRL asks for no mask
    assert answer["manylora_version"] == __version__


def test_sleep_mode_is_refused_with_its_cure():
    with pytest.raises(ConfigError, match=r"enable.sleep.mode.*a GPU of its own"):
        EngineArgs("base", enable_sleep_mode=True).resolved()


def test_server_info_has_what_trainers_check_and_no_secret(sampler, tiny_llama):
    response = sampler.http.get("/server_info?config_format=json")
    config = response.json()["vllm_config"]
    wanted = {
        "dtype": "torch.float32",
        "logprobs_mode": "processed_logprobs",
        "return_sampling_mask": True,
    }
    assert (
        wanted.items() <= config["model_config"].items()
        and config["lora_config"]["max_lora_rank"] == 8192
    )
    assert "hf_secret" not in response.text and str(tiny_llama) not in response.text
    assert (
        sampler.http.get("/liveness").is_success
        and 'kv_cache_size_tokens="' in sampler.http.get("/metrics").text
    )


@contextlib.contextmanager
def long_request(server, n):
    body = {
        "model": "a",
        "prompt": PROMPT,
        "max_tokens": 500,
        "n": n,
        "ignore_eos": True,
        "stream": True,
    }
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        yield lambda: {
            json.loads(event[6:])["choices"][0]["finish_reason"]
            for event in response.read().split(b"\n\n")[:-2]
        }


def test_a_pause_holds_new_requests_until_the_new_weights_are_there(sampler, tiny_adapters):
    assert sampler.post(
        "/load_lora_adapter", lora_name="policy", lora_path=str(tiny_adapters["a"])
    ).is_success
    with concurrent.futures.ThreadPoolExecutor() as pool:
        assert sampler.http.post("/pause?mode=keep&clear_cache=false").json() == {
            "status": "paused"
        }
        held = pool.submit(generate, sampler, "policy")
        assert (
            sampler.post("/tokenize", prompt="Hi").is_success
            and sampler.http.get("/is_paused").json()["is_paused"]
        )
        swap = sampler.post(
            "/skyrl/v1/load_lora_adapter", lora_name="policy", lora_path=str(tiny_adapters["b"])
        )
        assert not held.done() and sampler.http.post("/resume").is_success
        assert digest_of(held.result()) == digest_of(swap)


@pytest.mark.parametrize(
    ("mode", "reason"), [("abort", "abort"), pytest.param("wait", "length", marks=pytest.mark.slow)]
)
def test_what_a_pause_does_to_unfinished_requests(sampler, mode, reason):
    with long_request(sampler, 32 if mode == "abort" else 1) as reasons:
        assert sampler.http.post(f"/pause?mode={mode}").is_success
        assert sampler.metric("vllm:num_requests_running") == 0
        assert sampler.http.post("/resume").is_success and reasons() - {None} == {reason}


def test_the_prefix_cache_is_reset_but_not_by_a_web_page(sampler):
    def cached():
        usage = sampler.post("/v1/completions", prompt=[7] * 40, max_tokens=1).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(), cached()] == [0, 32]
    assert (
        sampler.http.post(
            "/reset_prefix_cache", headers={"origin": "https://page.example"}
        ).status_code
        == 400
    )
    assert cached() == 32 and sampler.http.post("/reset_prefix_cache").is_success and cached() == 0


def test_an_upload_is_the_adapter_that_its_folder_would_be(
    sampler, tiny_adapters, tmp_path, cache_folder
):
    folder = shutil.copytree(tiny_adapters["a"], tmp_path / "checkpoint")
    (folder / "chat_template.jinja").write_text("own {{ messages[0].content }}")
    (folder / "optimizer.pt").write_bytes(os.urandom(2**20))
    data = archive(folder, "run/checkpoint")
    pieces = (data[start : start + 70_001] for start in range(0, len(data), 70_001))
    response = sampler.http.put("/v1/adapters/team/pushed?pinned=true", content=pieces)
    assert (
        digest_of(response)
        == digest_of(generate(sampler, "team/pushed"))
        == identify("a", folder).digest
    )
    assert tokens_of(generate(sampler, "team/pushed")) == tokens_of(generate(sampler, "a"))
    assert (
        sampler.http.get("/tokenizer_info?model=team/pushed")
        .json()["chat_template"]
        .startswith("own")
    )
    [entry] = [
        each
        for each in sampler.http.get("/v1/adapters").json()["data"]
        if each["id"] == "team/pushed"
    ]
    assert (entry["source"], entry["origin"], entry["pinned"]) == ("upload:", "runtime", True)
    stored = f"v1/users/*/scratch/files/{entry['digest']}/*.jinja"
    assert list(cache_folder.glob(stored)) and not list(cache_folder.rglob("optimizer.pt"))
    assert sampler.post("/v1/unload_lora_adapter", lora_name="team/pushed").is_success
    wait_until(lambda: not list(cache_folder.glob(stored)))


def tar_of(*members):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as tar:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.type, info.size = (
                (tarfile.SYMTYPE, 0) if content is None else (tarfile.REGTYPE, len(content))
            )
            tar.addfile(info, io.BytesIO(content or b""))
    return data.getvalue()


def test_a_bad_upload_is_refused_with_its_cause_and_changes_nothing(
    sampler, tiny_adapters, cache_folder
):
    good = archive(tiny_adapters["b"])
    config = ("adapter_config.json", (tiny_adapters["b"] / "adapter_config.json").read_bytes())
    digest = digest_of(sampler.http.put("/v1/adapters/kept", content=good))
    for data, cause in [
        (b"", "not a tar archive"),
        (gzip.compress(good), "uncompressed"),
        (good[: len(good) // 2], "cut off"),
        (tar_of(config)[: 512 + -(-len(config[1]) // 512) * 512], "has no end"),
        (tar_of(("../outside", b"x")), "inside the adapter's folder"),
        (tar_of(("/outside", b"x")), "inside the adapter's folder"),
        (tar_of(("adapter_config.json", None)), "is a link"),
        (tar_of(config, config), "twice"),
        (tar_of(config), "upload has no adapter_model.safetensors"),
        (tar_of(config, ("adapter_model.safetensors", b"cut")), "cut off or damaged"),
        (tar_of(config, ("adapter_model.safetensors", bytes(3 * 2**20))), "--max-adapter-bytes"),
        (tar_of(*((str(number), b"") for number in range(1025))), "over 1024 files"),
    ]:
        response = sampler.http.put("/v1/adapters/kept", content=data)
        assert (
            response.status_code == 400
            and cause in response.text
            and str(cache_folder) not in response.text
        )
    assert digest_of(generate(sampler, "kept")) == digest
    assert sampler.http.put("/v1/adapters/base", content=good).status_code == 400


def test_mixes_at_the_start_and_at_runtime(sampler):
    assert tokens_of(generate(sampler, "ab")) == tokens_of(generate(sampler, "a"))
    loaded = sampler.post("/v1/load_lora_adapter", lora_name="ba", mix={"b": 0, "a": 1.0})
    assert (
        digest_of(loaded) == digest_of(generate(sampler, "ab")) != digest_of(generate(sampler, "a"))
    )
    for fields, status, cause in [
        ({"mix": {"a": 1, "missing": 1}}, 404, "missing"),
        ({"mix": {"base": 1}}, 400, "base model"),
        ({"mix": {"self": 1}}, 404, "does not exist"),
        ({"mix": {"a": "much"}}, 400, "weight of 'a'"),
        ({"mix": {}}, 400, "1 to 64"),
        ({"mix": {"a": 1}, "lora_path": "/a"}, 400, "one of lora_path"),
        ({"lora_path": "mix:a"}, 400, "NAME=WEIGHT"),
    ]:
        response = sampler.post("/v1/load_lora_adapter", lora_name="self", **fields)
        assert response.status_code == status and cause in response.text


@pytest.mark.parametrize(
    "field", [{"lora_scale": 0.5}, {"lora_scale": 0}, {"adapters": [{"name": "a", "scale": 1}]}]
)
def test_other_servers_scales_and_mixes_are_refused(sampler, field):
    response = sampler.post("/v1/completions", model="a", prompt="Hi", **field)
    assert response.status_code == 400 and "load a mix" in response.text


def test_the_router_passes_on_uploads_mixes_and_pauses(sampler, tiny_adapters):
    with healthy_router("--replica", sampler.url) as router:
        response = router.http.put("/v1/adapters/routed%20one", content=archive(tiny_adapters["c"]))
        assert (
            digest_of(response)
            == digest_of(generate(router, "routed one"))
            == digest_of(generate(sampler, "c"))
        )
        mixed = router.post(
            "/v1/load_lora_adapter", lora_name="routed-mix", mix={"routed one": 0.5}
        )
        assert digest_of(mixed) == digest_of(generate(router, "routed-mix"))
        assert router.http.post("/pause?mode=never").status_code == 400
        assert (
            router.http.post("/pause?mode=keep").is_success
            and sampler.http.get("/is_paused").json()["is_paused"]
        )
        assert router.http.post("/resume").is_success and generate(router, "a").is_success


@pytest.mark.slow
def test_a_restarted_replica_gets_uploads_and_mixes_again(sampler, tiny_llama, tiny_adapters):
    flags = tiny_llama, "--served-model-name", "base", "--allow-runtime-lora", "--device", "cpu"
    with serve(*flags) as second, healthy_router("--replica", sampler.url, second.url) as router:
        digest = digest_of(
            router.http.put("/v1/adapters/spread", content=archive(tiny_adapters["c"]))
        )
        mixed = digest_of(
            router.post("/v1/load_lora_adapter", lora_name="spread-half", mix={"spread": 0.5})
        )
        assert (
            digest_of(generate(sampler, "spread"))
            == digest_of(generate(second, "spread"))
            == digest
        )
        second.stop()
        with serve(*flags, "--port", second.url.rpartition(":")[2]) as again:
            wait_until(lambda: generate(again, "spread-half").is_success)
            assert [digest_of(generate(again, name)) for name in ("spread", "spread-half")] == [
                digest,
                mixed,
            ]


@pytest.mark.slow
def test_changes_need_the_permission_to_load(tiny_llama, tiny_adapters):
    with serve(tiny_llama, "--device", "cpu") as server:
        for path in (
            "/pause",
            "/resume",
            "/reset_prefix_cache",
            "/load_lora_adapter",
            "/skyrl/v1/load_lora_adapter",
        ):
            assert (
                server.post(path, lora_name="a", lora_path=str(tiny_adapters["a"])).status_code
                == 403
            )
        assert (
            server.http.put("/v1/adapters/a", content=archive(tiny_adapters["a"])).status_code
            == 403
        )


def test_rollouts_take_nothing_from_a_generation_config(sampler, tiny_adapters, tmp_path):
    folder = shutil.copytree(tiny_adapters["a"], tmp_path / "shaped")
    config = {"do_sample": False, "top_k": 2, "repetition_penalty": 2, "max_new_tokens": 1}
    config["suppress_tokens"] = list(range(3, 200))
    (folder / "generation_config.json").write_text(json.dumps(config))
    sampler.post("/v1/load_lora_adapter", lora_name="shaped", lora_path=str(folder))
    plain, shaped = (
        generate(sampler, name, logprobs=0).json()["choices"] for name in ("a", "shaped")
    )
    completion = sampler.post(
        "/v1/completions", model="shaped", prompt=PROMPT, max_tokens=5, return_token_ids=True
    )
    sampler.post("/v1/unload_lora_adapter", lora_name="shaped")
    assert (
        shaped[0]["token_ids"]
        == plain[0]["token_ids"]
        != completion.json()["choices"][0]["token_ids"]
    )
    assert shaped[0]["sampling_mask"] is None
