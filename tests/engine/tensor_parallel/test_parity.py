"""Several ranks against PEFT and against one rank: every family, every kind of adapter, and awkward
head counts.
"""

import threading

import psutil
import pytest
import torch

from manylora import LLM, LoRARequest, SamplingParams
from manylora.errors import ConfigError, EngineDeadError
from tests.support import adapter_kinds
from tests.support.engine import Driver, random_prompt
from tests.support.families import CASES, build_case
from tests.support.marks import WITHOUT_GPU
from tests.support.tiny import (
    SPREAD,
    largest_gap,
    mean_gap,
    reference_logprobs,
    reference_model,
    save_adapter,
    save_llama,
)

GPU_SIZES = {
    "max_num_seqs": 16,
    "max_num_batched_tokens": 256,
    "kv_cache_memory_bytes": 2**26,
    "adapter_memory": 2**26,
}
SMOLLM2_HEADS = {
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "head_dim": 16,
    "hidden_size": 144,
}
GPU_KINDS = [
    "plain",
    "dora-bias",
    "lora-bias",
    "saved-linears",
    "grown-lora",
    "tokens",
    "saved-norms",
]

forked = pytest.mark.usefixtures("forked_ranks")


def quick_if(condition, *values):
    return pytest.param(*values, marks=[] if condition else pytest.mark.slow)


def answer_kinds(base, built, **settings):
    with Driver(base, **settings) as driver:
        work = [
            (adapter_kinds.prompt_for(each.vocab_size), driver.load(each.folder)) for each in built
        ]
        return driver.generate(work, max_tokens=3, prompt_logprobs=0)


def build_kinds(kinds, root, **overrides):
    base = adapter_kinds.save_base(root / "base", **overrides)
    return base, [adapter_kinds.build(kind, base, root / kind) for kind in kinds]


def logprobs_of(answer):
    return torch.tensor([entry.logprob for entry in answer.prompt_logprobs + answer.logprobs])


def check_against_one_rank(kinds, root, ranks, **overrides):
    base, built = build_kinds(kinds, root, **overrides)
    alone, split = (
        answer_kinds(base, built, device="cpu", tensor_parallel_size=size) for size in (1, ranks)
    )
    with Driver(base, device="cpu") as driver:
        plain = driver.generate(
            [([min(t, 258) for t in one.prompt], None) for one in alone], prompt_logprobs=0
        )
    for kind, each, one, several, unadapted in zip(kinds, built, alone, split, plain, strict=True):
        assert several.tokens == one.tokens, kind
        assert mean_gap(logprobs_of(several), logprobs_of(one)) < 2e-5, kind
        assert largest_gap(logprobs_of(several), logprobs_of(one)) < 1e-4, kind
        assert several.largest_gap(each.reference) < 1e-4, kind
        assert mean_gap(logprobs_of(several)[:23], logprobs_of(unadapted)[:23]) > 0.005, kind


QUICK_FAMILIES = [
    (name, "generate") for name in ("llama", "phi3", "gpt2", "qwen3.5", "gemma4-small", "qwen3-moe")
]
QUICK_FAMILIES += [("qwen4", "generate"), ("bert", "classify"), ("modernbert", "embed")]


@forked
@pytest.mark.parametrize(
    ("name", "task"), [quick_if((name, task) in QUICK_FAMILIES, name, task) for name, task in CASES]
)
def test_every_family(name, task, tmp_path):
    case = build_case(name, task, tmp_path)
    with Driver(
        case.base, device="cpu", max_num_batched_tokens=128, tensor_parallel_size=2
    ) as driver:
        case.assert_exact(driver)


@forked
@pytest.mark.parametrize("tied", [False, quick_if(False, True)])
def test_every_kind_of_adapter(tied, tmp_path):
    check_against_one_rank(list(adapter_kinds.FEATURES), tmp_path, 2, tied=tied)


@forked
@pytest.mark.parametrize(
    ("ranks", "heads", "kv_heads"),
    [
        (2, 9, 3),  # SmolLM2's: the second rank's second group is padding
        (2, 4, 1),  # both ranks hold the one KV head
        (3, 4, 2),  # the last rank has nothing but padding
        quick_if(False, 4, 9, 3),
        # Two ranks share each KV head, and split its three queries unevenly.
        quick_if(False, 4, 6, 2),
    ],
)
def test_awkward_head_counts(ranks, heads, kv_heads, tmp_path):
    sizes = {
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "hidden_size": 8 * heads,
    }
    kinds = ["plain", "dora-bias", "saved-linears", "grown-lora"]
    check_against_one_rank(kinds, tmp_path, ranks, tied=True, intermediate_size=97, **sizes)


@forked
def test_more_ranks_than_heads_are_refused(tmp_path):
    base = save_llama(tmp_path, num_attention_heads=1, num_key_value_heads=1)
    with pytest.raises(ConfigError, match="2 tensor-parallel ranks cannot share 1 attention heads"):
        Driver(base, device="cpu", tensor_parallel_size=2)


@forked
def test_sampling_preemption_and_eviction_match_one_rank(tiny_llama, tiny_adapters):
    def answers(ranks):
        cramped = {
            "kv_cache_memory_bytes": 9 * 8192 // ranks,
            "adapter_memory": 80_000,
            "host_adapter_memory": 0,
        }
        with Driver(
            tiny_llama,
            device="cpu",
            tensor_parallel_size=ranks,
            max_num_batched_tokens=13,
            **cramped,
        ) as d:
            adapters = [None, *map(d.load, tiny_adapters.values())]
            assert sum(adapter.nbytes for adapter in adapters[1:]) > 80_000
            work = [(random_prompt(20 + n, n), adapters[n % 4]) for n in range(8)]
            done = d.generate(work, max_tokens=25, temperature=1.0, presence_penalty=0.5)
            assert d.stats.preemptions > 0
        return [answer.tokens for answer in done]

    assert answers(2) == answers(1)


def check_llm(base, adapter, tolerance, **settings):
    prompt, before = random_prompt(30, 0), psutil.Process().children(recursive=True)
    with LLM(base, tensor_parallel_size=2, **settings) as llm:
        processes = [
            each for each in psutil.Process().children(recursive=True) if each not in before
        ]
        sockets = [socket for process in processes for socket in process.net_connections()]
        [output] = llm.generate(
            [prompt], SamplingParams(prompt_logprobs=0), lora_request=LoRARequest("a", 1, adapter)
        )
    ours = [
        position[token].logprob
        for position, token in zip(output.prompt_logprobs[1:], prompt[1:], strict=True)
    ]
    expected = reference_logprobs(reference_model(base, adapter), prompt)
    assert mean_gap(ours, expected) < tolerance and largest_gap(ours, expected) < SPREAD * tolerance
    assert mean_gap(ours, reference_logprobs(reference_model(base), prompt)) > 0.01
    assert len(processes) == 2
    assert {socket.laddr.ip for socket in sockets} <= {"127.0.0.1", "::1"}
    assert not psutil.wait_procs(processes, 60)[1]


@pytest.mark.slow
def test_llm_starts_real_ranks_on_loopback_and_leaves_none(tiny_llama, tiny_adapters):
    check_llm(tiny_llama, tiny_adapters["a"], 1e-4, device="cpu")


@pytest.mark.slow
def test_smollm2_itself(tmp_path):
    from manylora.sources import fetch_model

    base = fetch_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    check_llm(base, save_adapter(base, tmp_path, strength=0.01), 1e-4, device="cpu")


@pytest.mark.slow
@WITHOUT_GPU
def test_triton_kernels_in_the_interpreter(tmp_path, monkeypatch):
    monkeypatch.setenv("MANYLORA_KERNELS", "triton")
    base, built = build_kinds(GPU_KINDS, tmp_path, tied=True, num_hidden_layers=2, **SMOLLM2_HEADS)
    for each, answer in zip(
        built, answer_kinds(base, built, device="cpu", tensor_parallel_size=2), strict=True
    ):
        assert answer.largest_gap(each.reference) < 1e-4, each.folder.name


def check_on_gpus(root, ranks, graphs):
    base, built = build_kinds(GPU_KINDS, root, tied=True, initializer_range=0.05, **SMOLLM2_HEADS)
    unadapted = reference_model(base)
    with Driver(
        base, device="cuda", dtype="float16", tensor_parallel_size=ranks, **GPU_SIZES
    ) as driver:
        work = [
            (adapter_kinds.prompt_for(each.vocab_size), driver.load(each.folder)) for each in built
        ]
        answers = driver.generate(
            [*work, (random_prompt(100, 0), None)], max_tokens=12, prompt_logprobs=0
        )
        assert bool(driver.engine._runner.backend.replays) == graphs
    plain = answers.pop()
    assert plain.gap(unadapted) < 0.01 and plain.largest_gap(unadapted) < SPREAD * 0.01
    for each, answer in zip(built, answers, strict=True):
        assert answer.gap(each.reference) < 0.01, each.folder.name
        assert answer.largest_gap(each.reference) < SPREAD * 0.01, each.folder.name
        assert each.vocab_size != 259 or answer.gap(unadapted) > 3 * answer.gap(each.reference), (
            each.folder.name
        )


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() > 1, reason="set CUDA_VISIBLE_DEVICES to one GPU")
def test_two_ranks_share_one_gpu(tmp_path):
    check_on_gpus(tmp_path, 2, graphs=False)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs several GPUs")
def test_several_gpus_over_nccl_with_graphs(tmp_path):
    check_on_gpus(tmp_path, min(8, torch.cuda.device_count()), graphs=True)


@pytest.mark.gpu
def test_a_killed_rank_stops_a_busy_gpu_replica(tiny_llama):
    with LLM(tiny_llama, tensor_parallel_size=2, skip_tokenizer_init=True, **GPU_SIZES) as llm:
        family = psutil.Process().children(recursive=True)
        [rank] = [
            process
            for process in family
            if "manylora.engine.tensor_parallel.rank" in process.cmdline()
        ]
        threading.Timer(1, rank.kill).start()
        with pytest.raises(EngineDeadError, match="rank 1 was killed"):
            llm.generate([[5]] * 512, SamplingParams(max_tokens=500, ignore_eos=True))
