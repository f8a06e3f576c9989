import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import save_file
from transformers import AutoTokenizer, BertConfig, BertForSequenceClassification, BertTokenizer

from manylora import ModelRegistry
from manylora.config.engine import EngineConfig
from manylora.errors import ConfigError
from manylora.layers import Activation, Embedding, Linear
from manylora.models import Bert, Model
from manylora.models.loading.spec import read_model_spec
from manylora.protocol import Pooling
from tests.support.engine import Driver
from tests.support.families import FAMILIES
from tests.support.s3 import s3, s3_server  # noqa: F401
from tests.support.tiny import perturb

DOC_EXAMPLE = re.search(
    r"```python\n(.*?)```",
    (Path(__file__).parents[2] / "docs/reference/models.md").read_text(),
    re.S,
)[1]
QUERY, DOCUMENTS = "red shoes", ["shoes that are red", "a blue hat", "red"]
JOB = """
import asyncio, json, sys
from manylora import AsyncEngineArgs, AsyncLLM, LoRARequest, PoolingParams

async def main(base, adapter, pairs):
    overrides = {"architectures": ["AcmeRanker"]}
    args = AsyncEngineArgs(model=base, device="cpu", enable_lora=True, hf_overrides=overrides)
    engine = AsyncLLM.from_engine_args(args)

    async def score(pair, lora):
        params = PoolingParams(task="classify", use_activation=False)
        async for output in engine.encode(pair, params, "id", lora_request=lora):
            return float(output.outputs.data[0])

    loras = LoRARequest("customer", 1, adapter), None
    scores = []
    for lora in loras:
        scores.append(await asyncio.gather(*(score(pair, lora) for pair in json.loads(pairs))))
    print(json.dumps(scores))
    engine.shutdown()

asyncio.run(main(*sys.argv[1:]))
"""


class AcmeInTransformers(BertForSequenceClassification):
    def __init__(self, config):
        super().__init__(config)
        self.projection = torch.nn.Linear(config.hidden_size, config.hidden_size)
        self.post_init()

    def forward(self, input_ids, token_type_ids, **_):
        pooled = self.bert(
            input_ids=input_ids, token_type_ids=token_type_ids
        ).last_hidden_state.mean(1)
        return self.classifier(self.bert.pooler.dense(self.projection(pooled).relu()).tanh())


@pytest.mark.slow
def test_a_search_team_scores_from_s3_with_the_documented_architecture(s3, tmp_path):
    """The class lives in the script's __main__, and must reach the engine's own process."""
    base, adapter = tmp_path / "base", tmp_path / "customer"
    words = [
        "[UNK]",
        "[PAD]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *sorted(set(" ".join([QUERY, *DOCUMENTS]).split())),
    ]
    BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(base)
    torch.manual_seed(0)
    AcmeInTransformers(BertConfig(**FAMILIES["bert"].settings, num_labels=1)).save_pretrained(base)
    config = LoraConfig(task_type="SEQ_CLS", target_modules=["query", "value", "projection"])
    trained = get_peft_model(AcmeInTransformers.from_pretrained(base), config)
    perturb(trained)
    trained.save_pretrained(adapter)
    settings = json.loads((adapter / "adapter_config.json").read_text())
    (adapter / "adapter_config.json").write_text(
        json.dumps(settings | {"base_model_name_or_path": "/gone/run-7/base"})
    )

    encoded = [AutoTokenizer.from_pretrained(base)(QUERY, document) for document in DOCUMENTS]
    pairs = [
        {"prompt_token_ids": pair["input_ids"], "token_type_ids": pair["token_type_ids"]}
        for pair in encoded
    ]
    (script := tmp_path / "job.py").write_text(DOC_EXAMPLE + JOB)
    arguments = (
        s3.upload(base, "models/ranker"),
        s3.upload(adapter, "adapters/customer"),
        json.dumps(pairs),
    )
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "hub")}
    job = subprocess.run(
        [sys.executable, script, *arguments],
        env=offline,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert job.returncode == 0, job.stderr

    references = [PeftModel.from_pretrained(AcmeInTransformers.from_pretrained(base), adapter)]
    references.append(AcmeInTransformers.from_pretrained(base))
    tensors = [{name: torch.tensor([ids]) for name, ids in pair.items()} for pair in encoded]
    expected = np.array([[model.eval()(**pair).item() for pair in tensors] for model in references])
    np.testing.assert_allclose(json.loads(job.stdout), expected, atol=1e-4)
    assert np.abs(expected[0] - expected[1]).min() > 0.05


class Bag(Model):
    """Shares nothing with a family, not even a config class."""

    def __init__(self, config, task):
        super().__init__(config, task)
        self.words = Embedding(config.vocab_size, config.hidden_size, vocabulary=True)
        self.mix = Linear(config.hidden_size, config.hidden_size)
        self.activation = Activation("relu")

    def forward(self, batch):
        return self.activation(self.mix(self.words(batch.token_ids, batch), batch), batch)


class BagWithForeignWeights(Bag):
    def __init__(self, config, task):
        super().__init__(config, task)
        self.extra = torch.nn.Linear(2, 2)


@pytest.fixture
def bag(tmp_path):
    """Its folder, and the same model in plain PyTorch."""
    torch.manual_seed(0)
    model = torch.nn.Sequential()
    model.words, model.mix, model.relu = (
        torch.nn.Embedding(20, 16),
        torch.nn.Linear(16, 16, False),
        torch.nn.ReLU(),
    )
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    sizes = {"vocab_size": 20, "hidden_size": 16, "max_position_embeddings": 32}
    (tmp_path / "config.json").write_text(
        json.dumps({"architectures": ["Bag"], "model_type": "bag"} | sizes)
    )
    return tmp_path, model


def test_a_model_built_from_the_layers_gets_adapters(bag):
    folder, model = bag
    ids = torch.tensor([3, 1, 4, 15])
    expected = [model(ids).mean(0).detach()]
    perturb(trained := get_peft_model(model, LoraConfig(target_modules=["mix"])))
    trained.save_pretrained(folder / "adapter")
    expected.append(trained(ids).mean(0).detach())
    with Driver(folder, device="cpu", architectures={"Bag": Bag}) as driver:
        adapters = None, driver.load(folder / "adapter")
        answers = driver.pool(
            [(ids.tolist(), adapter, Pooling(use_activation=False)) for adapter in adapters]
        )
    np.testing.assert_allclose(
        [answer.last.pooled for answer in answers], torch.stack(expected), atol=1e-5
    )
    assert (expected[0] - expected[1]).norm() > 0.05


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("acme_not_installed:Bag", "cannot import"),
        (torch.nn.Linear, r"not a subclass of manylora\.models\.Model"),
        (BagWithForeignWeights, "parameters outside manylora's layers"),
    ],
)
def test_a_class_that_cannot_serve_is_refused(target, message, bag):
    with pytest.raises(ConfigError, match=message):
        Driver(bag[0], device="cpu", architectures={"Bag": target})


def test_an_entry_point_registers_and_a_call_replaces_it(tmp_path, monkeypatch):
    (metadata := tmp_path / "acme-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[manylora.models]\nAcme = acme_plugin:Acme\n")
    (tmp_path / "acme_plugin.py").write_text(
        "from manylora.models import Bert\nclass Acme(Bert): pass\n"
    )
    config = {"architectures": ["Acme"], "model_type": "acme", "id2label": {"0": "relevant"}}
    (tmp_path / "config.json").write_text(json.dumps(FAMILIES["bert"].settings | config))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(ModelRegistry, "_models", {})

    def served():
        return read_model_spec(
            EngineConfig(model=str(tmp_path), architectures=ModelRegistry.registered())
        ).model

    assert (type(served()).__name__, served().task) == ("Acme", "classify")
    ModelRegistry.register_model("Acme", Bert)
    assert type(served()) is Bert


@pytest.mark.parametrize(
    ("name", "target"), [("", Bert), (Bert, "Acme"), ("Acme", "acme.Acme"), ("Acme", None)]
)
def test_a_bad_registration_is_refused(name, target):
    with pytest.raises(ConfigError):
        ModelRegistry.register_model(name, target)
