"""Two replicas on an existing two-node cluster, whose nodes see neither the base, the adapters nor
our code.
"""

import contextlib
import json
import os
import shutil
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors.torch import load_file

from manylora import LLM, LoRARequest, ModelRegistry, SamplingParams
from manylora.errors import AdapterError
from manylora.frontend.params import StructuredOutputsParams
from manylora.sources import identify
from tests.support.adapter_kinds import edit_config
from tests.support.engine import random_prompt
from tests.support.isolation import in_namespaces
from tests.support.ray_cluster import ReplicaLog, two_nodes
from tests.support.rollouts import SCORED, output_gap
from tests.support.server import wait_until
from tests.support.tiny import largest_gap, mean_gap, reference_logprobs, reference_model

HOUSE_MODEL = "from manylora.models import Llama\n\nclass HouseLlama(Llama):\n    pass\n"
SETTINGS = {"hf_overrides": {"architectures": ["HouseLlama"]}, "max_num_seqs": 4, "device": "cpu"}


@pytest.fixture(scope="module")
def fleet(tiny_llama, tiny_adapters, tmp_path_factory):
    private = tmp_path_factory.mktemp("private")
    with two_nodes(private) as (address, remove_node), ReplicaLog() as log:
        base = shutil.copytree(tiny_llama, private / "base")
        loras = [
            LoRARequest(name, number, shutil.copytree(folder, private / name))
            for number, (name, folder) in enumerate(tiny_adapters.items(), 1)
        ]
        (private / "house_model.py").write_text(HOUSE_MODEL)
        sys.path.insert(0, str(private))
        ModelRegistry.register_model("HouseLlama", "house_model:HouseLlama")
        with LLM(
            base,
            data_parallel_size=2,
            ray_address=address,
            download_dir=private / "cache",
            **SETTINGS,
        ) as llm:
            yield SimpleNamespace(
                llm=llm, base=base, loras=loras, log=log, private=private, remove_node=remove_node
            )


def check_answers(fleet, loras, count=8):
    prompts = [random_prompt(100 + number, number) for number in range(count * len(loras))]
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=0, ignore_eos=True)
    outputs = fleet.llm.generate(prompts, params, lora_request=loras * count, use_tqdm=False)
    references = {
        lora: reference_model(fleet.base, lora and lora.lora_path) for lora in {None, *loras}
    }
    for prompt, lora, output in zip(prompts, loras * count, outputs, strict=True):
        [choice] = output.outputs
        ours = [
            position[token].logprob
            for position, token in zip(choice.logprobs, choice.token_ids, strict=True)
        ]
        own, base = (
            reference_logprobs(references[key], prompt + choice.token_ids)[-4:]
            for key in (lora, None)
        )
        assert output.prompt_token_ids == prompt
        assert output.adapter_digest == (lora and identify("", lora.lora_path).digest)
        assert largest_gap(ours, own) < 1e-4 and (lora is None or mean_gap(ours, base) > 0.01)


def copies():
    return {
        folder: len(list(folder.glob("adapter-*")))
        for folder in Path(tempfile.gettempdir()).glob("manylora-*-[01]")
    }


def test_files_and_code_reach_the_workers(fleet):
    check_answers(fleet, [None, *fleet.loras])
    assert fleet.llm.llm_engine.info.architecture == "HouseLlama"
    if in_namespaces():
        assert len(fleet.log.find(r"cannot see \S+/base;")) == 2
        assert list(copies().values()) == [3, 3]


def test_a_refusal_costs_one_adapter(fleet):
    broken = shutil.copytree(fleet.loras[0].lora_path, fleet.private / "broken")
    edit_config(broken, r=5)
    with pytest.raises(AdapterError, match="broken"):
        fleet.llm.llm_engine.add_lora(LoRARequest("broken", 9, broken))
    check_answers(fleet, fleet.loras[:1], count=1)


def test_a_swap_and_an_unload_reach_both_replicas(fleet):
    lora = LoRARequest("live", 7, shutil.copytree(fleet.loras[0].lora_path, fleet.private / "live"))
    for alpha in 4, 16:
        edit_config(Path(lora.lora_path), lora_alpha=alpha)
        check_answers(fleet, [lora], count=24)  # too many tokens for one replica
    fleet.llm.llm_engine.remove_lora(7)
    wait_until(lambda: not in_namespaces() or list(copies().values()) == [3, 3])


def test_pushed_tensors_and_their_mix_reach_both_replicas(fleet):
    engine, folder = fleet.llm.llm_engine, Path(fleet.loras[1].lora_path)
    tensors = {
        name: tensor * 0.5
        for name, tensor in load_file(folder / "adapter_model.safetensors").items()
    }
    pushed = engine.add_lora_from_tensors(
        "pushed", 30, tensors, json.loads((folder / "adapter_config.json").read_text())
    )
    whole = engine.add_lora_mix("whole", 31, {pushed: 4})
    engine.remove_lora(30)
    # Too many tokens for one replica.
    prompts = [random_prompt(100 + number, number) for number in range(24)]
    reference = reference_model(fleet.base, folder)
    outputs = fleet.llm.generate(prompts, SCORED, lora_request=whole, use_tqdm=False)
    assert max(output_gap(output, reference) for output in outputs) < 1e-4
    # The part, and the mix's copy of it.
    assert not in_namespaces() or list(copies().values()) == [5, 5]
    engine.remove_lora(31)
    wait_until(lambda: not in_namespaces() or list(copies().values()) == [3, 3])


def interrupted_batch(fleet, interrupt):
    """Sequences that stream, sample, count their own tokens and follow a grammar, as one engine
    answers them.
    """
    long = {"max_tokens": 150, "ignore_eos": True, "seed": 3}
    kinds = [
        SamplingParams(temperature=0, **long),
        SamplingParams(stop="never said", presence_penalty=1.0, prompt_logprobs=0, **long),
        SamplingParams(
            stop="never said",
            structured_outputs=StructuredOutputsParams(regex="(ab[0-9]){45}"),
            **long,
        ),
    ]
    prompts = [random_prompt(20, number) for number in range(24)]
    work = {
        "sampling_params": kinds * 8,
        "lora_request": [None, *fleet.loras] * 6,
        "use_tqdm": False,
    }
    steps = fleet.llm.llm_engine.stats.steps
    with ThreadPoolExecutor(1) as thread:
        batch = thread.submit(fleet.llm.generate, prompts, **work)
        wait_until(
            lambda: (
                fleet.llm.llm_engine.stats.steps > steps + 120
                and fleet.llm.llm_engine.stats.running == 8
            )
        )
        interrupt()
        outputs = batch.result()
    with LLM(fleet.base, **SETTINGS | {"max_num_seqs": 24}) as alone:
        for ours, wanted in zip(outputs, alone.generate(prompts, **work), strict=True):
            assert ours.outputs[0].token_ids == wanted.outputs[0].token_ids
            assert (ours.outputs[0].text, ours.adapter_digest) == (
                wanted.outputs[0].text,
                wanted.adapter_digest,
            )
            assert len(ours.prompt_logprobs or ()) == len(wanted.prompt_logprobs or ())


def test_a_worker_killed_midway_loses_nothing_and_comes_back(fleet):
    fleet.llm.llm_engine.pin_lora(1)
    victim = fleet.log.workers()[1]
    interrupted_batch(fleet, lambda: os.kill(victim, signal.SIGKILL))
    [moved] = fleet.log.find(r"its (\d+) unfinished requests go on elsewhere")
    assert int(moved) > 0
    wait_until(lambda: fleet.log.workers()[1] != victim, 300)
    wait_until(lambda: not in_namespaces() or sorted(copies().values()) == [1, 3])  # the pinned one
    check_answers(fleet, fleet.loras[1:2], count=24)
    assert not in_namespaces() or sorted(copies().values()) == [2, 3]


@pytest.mark.slow
def test_a_node_lost_midway_loses_nothing(fleet):
    losses = len(fleet.log.find("unfinished requests go on elsewhere"))

    def lose_node():
        """Ray takes longer to lose a node than the batch would take to end."""
        workers = list(fleet.log.workers().values())
        for worker in workers:
            os.kill(worker, signal.SIGSTOP)
        fleet.remove_node()
        wait_until(lambda: len(fleet.log.find("unfinished requests go on elsewhere")) > losses)
        for worker in workers:
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker, signal.SIGCONT)

    interrupted_batch(fleet, lose_node)
    assert len(fleet.log.find("unfinished requests go on elsewhere")) == losses + 1
    check_answers(fleet, [None, *fleet.loras], count=1)
