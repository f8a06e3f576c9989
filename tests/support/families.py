"""A tiny random model of every family, for every task, with adapters, and how far an engine is from
PEFT on them.
"""

from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
import transformers
from packaging.version import Version
from peft import LoraConfig, PeftModel, get_peft_model

from manylora.protocol import Pooling
from tests.support.engine import random_prompt
from tests.support.tiny import perturb

AUTO_CLASSES = {
    "generate": transformers.AutoModelForCausalLM,
    "embed": transformers.AutoModel,
    "classify": transformers.AutoModelForSequenceClassification,
}
PAD = 1
_TOKENS = {
    "vocab_size": 259,
    "pad_token_id": PAD,
    "bos_token_id": 0,
    "eos_token_id": 2,
    "initializer_range": 0.1,
}
_SIZES = _TOKENS | {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
}
_ENCODER = _SIZES | {"intermediate_size": 96}
_DECODER = _ENCODER | {"num_key_value_heads": 2}
_WINDOW = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = _DECODER | _WINDOW | {"head_dim": 32, "query_pre_attn_scalar": 24}
_ROUTED = {"moe_intermediate_size": 40, "num_experts_per_tok": 3}
_GEMMA3_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 10000.0},
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
_LONG_ROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0, 1.5, 2.0, 2.5, 3.0, 3.5],
    "long_factor": [9.0] * 6,
}
_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_QV = ["q_proj", "v_proj"]


class Family(NamedTuple):
    model_type: str
    settings: dict
    targets: list = _QV
    """For an adapter that changes only a few modules."""
    embedding: str = "embed_tokens"
    norm: str = "post_attention_layernorm"
    tasks: tuple = ("generate", "embed", "classify")
    causal: bool = True
    tower: bool = False
    """Published checkpoints have one, and only the class with it generates."""


def _encoder(model_type, settings, targets, embedding="word_embeddings", norm="LayerNorm"):
    return Family(
        model_type, settings, targets, embedding, norm, ("embed", "classify"), causal=False
    )


_generator = partial(Family, tasks=("generate",))


def _with_tower(model_type, text, vision, **fields):
    settings = {"text_config": text, "vision_config": vision, "initializer_range": 0.1}
    return _generator(model_type, settings, tower=True, **fields)


_QWEN_VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "depth": 1,
    "num_heads": 2,
    "out_hidden_size": 64,
}
_INTERLEAVED_ROPE = {
    "rope_type": "default",
    "rope_theta": 1000.0,
    "mrope_section": [4, 2, 2],
    "mrope_interleaved": True,
}
_MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1000.0,
    "factor": 16.0,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
_MINISTRAL3_ROPE |= {"original_max_position_embeddings": 8, "llama_4_scaling_beta": 0.5}
_DELTA_TARGETS = ["in_proj_qkv", "in_proj_a", "q_proj"]
_QWEN3_5 = _DECODER | {"head_dim": 64, "layer_types": ["linear_attention", "full_attention"]}
_QWEN3_5 |= {"linear_key_head_dim": 16, "linear_value_head_dim": 32, "linear_num_key_heads": 2}
_QWEN3_5 |= {
    "linear_num_value_heads": 4,
    "rope_parameters": _INTERLEAVED_ROPE | {"partial_rotary_factor": 0.25},
}
_SHARED = _ROUTED | {"num_experts": 5, "shared_expert_intermediate_size": 24}
# Past 19 tokens, the indexer leaves groups out. It has many heads, since scores tie at zero where
# all are negative, and transformers breaks ties at will.
_QWEN4 = _QWEN3_5 | {"layer_types": ["linear_attention", "indexed_attention"], "hc_lowrank": 12}
_QWEN4 |= {"indexer_budget": 16, "indexer_head_dim": 32, "indexer_n_heads": 14}
_QWEN4_TARGETS = ["in_proj_qkv", "index_qk_proj", "input_mix_weight_up", "block_inject_weight"]
_NEMOTRON = _DECODER | _ROUTED | {"head_dim": 16, "hybrid_override_pattern": "ME*-"}
_NEMOTRON |= {"mamba_num_heads": 6, "mamba_head_dim": 20, "n_groups": 2, "ssm_state_size": 16}
_NEMOTRON |= {"n_routed_experts": 6, "moe_shared_expert_intermediate_size": 24, "chunk_size": 16}
_NEMOTRON |= {"num_hidden_layers": 4, "routed_scaling_factor": 2.5}
_GRANITE4 = _DECODER | {"layer_types": ["linear_attention", "full_attention"]}
_GRANITE4 |= {"mamba_n_heads": 4, "mamba_d_state": 24, "mamba_chunk_size": 16}
_GRANITE4 |= {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 0.7}
_GRANITE4 |= {"attention_multiplier": 0.2, "shared_intermediate_size": 48, "rms_norm_eps": 1e-2}
_LFM = _DECODER | {"layer_types": ["conv", "full_attention"]}
_LFM3 = _DECODER | {"head_dim": 16, "sliding_window": 8, "num_hidden_layers": 3}
_LFM3 |= {"layer_types": ["sliding_attention", "full_attention", "conv"]}
_LATENT = _ENCODER | {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 64}
_LATENT |= {"qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 24}
_DEEPSEEK = _LATENT | _ROUTED | {"n_routed_experts": 8, "first_k_dense_replace": 1}
_DEEPSEEK_ROPE = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 8.0, "mscale": 1.0}
_DEEPSEEK_ROPE |= {"mscale_all_dim": 0.7, "original_max_position_embeddings": 16}
_GROUPED = _DEEPSEEK | {"n_group": 4, "topk_group": 2, "rope_parameters": _DEEPSEEK_ROPE}
_ABSORBED = ["kv_b_proj"]
_GEMMA4 = (
    _DECODER | _WINDOW | {"head_dim": 16, "global_head_dim": 32, "final_logit_softcapping": 5.0}
)
_GEMMA4_LARGE = _GEMMA4 | {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
}
_GEMMA4_SMALL = _GEMMA4 | {
    "num_hidden_layers": 4,
    "layer_types": _WINDOW["layer_types"] * 2,
    "num_kv_shared_layers": 2,
}
_GEMMA4_SMALL |= {
    "hidden_size_per_layer_input": 16,
    "vocab_size_per_layer_input": 259,
    "use_double_wide_mlp": True,
}
_MODERN = _ENCODER | {
    "local_attention": 8,
    "global_attn_every_n_layers": 2,
    "cls_token_id": 0,
    "sep_token_id": 2,
}
FAMILIES = {
    "llama": Family("llama", _DECODER | {"attention_bias": True, "mlp_bias": True}),
    "llama-3.1": _generator(
        "llama",
        _DECODER
        | {
            "rope_parameters": _LLAMA3_ROPE
            | {"original_max_position_embeddings": 16, "rope_theta": 500.0}
        },
    ),
    "llama-bidirectional": Family(
        "llama", _DECODER | {"is_causal": False}, tasks=("embed",), causal=False
    ),
    "mistral": Family("mistral", _DECODER | {"sliding_window": 8, "head_dim": 32}),
    "qwen2": Family(
        "qwen2", _DECODER | _WINDOW | {"use_sliding_window": True, "tie_word_embeddings": True}
    ),
    "qwen3": Family(
        "qwen3",
        _DECODER
        | {
            "head_dim": 32,
            "rope_parameters": {
                "rope_type": "yarn",
                "factor": 4.0,
                "original_max_position_embeddings": 32,
            },
        },
        norm="k_norm",
    ),
    "qwen3-moe": Family(
        "qwen3_moe",
        _DECODER
        | _ROUTED
        | {
            "num_hidden_layers": 3,
            "mlp_only_layers": [0],
            "num_experts": 6,
            "norm_topk_prob": False,
        },
    ),
    "mixtral": _generator("mixtral", _DECODER | {"num_local_experts": 4, "sliding_window": 8}),
    "gemma": Family("gemma", _DECODER | {"head_dim": 32, "num_key_value_heads": 1}),
    "gemma2": Family(
        "gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 5.0}
    ),
    "gemma3": Family("gemma3_text", _GEMMA | {"rope_parameters": _GEMMA3_ROPE}, norm="q_norm"),
    "gemma3-bidirectional": Family(
        "gemma3_text",
        _GEMMA | {"use_bidirectional_attention": True},
        tasks=("embed",),
        causal=False,
    ),
    "gemma3-multimodal": Family(
        "gemma3",
        {
            "text_config": _GEMMA,
            "vision_config": _VISION | {"image_size": 16, "patch_size": 8},
            "mm_tokens_per_image": 4,
        },
    ),
    "ministral": _generator("ministral", _DECODER | _WINDOW | {"head_dim": 16}),
    "ministral3": _with_tower(
        "mistral3",
        _DECODER
        | {"model_type": "ministral3", "head_dim": 16, "rope_parameters": _MINISTRAL3_ROPE},
        _VISION | {"model_type": "pixtral", "head_dim": 8},
    ),
    "qwen2.5-vl": _with_tower(
        "qwen2_5_vl",
        _DECODER
        | {
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 1000.0,
                "mrope_section": [2, 3, 3],
            }
        },
        _QWEN_VISION | {"fullatt_block_indexes": [0]},
    ),
    "qwen3-vl": _with_tower(
        "qwen3_vl",
        _DECODER | {"head_dim": 16, "rope_parameters": _INTERLEAVED_ROPE},
        _QWEN_VISION | {"deepstack_visual_indexes": [0]},
    ),
    "qwen3-vl-moe": _with_tower(
        "qwen3_vl_moe",
        _DECODER
        | _ROUTED
        | {"head_dim": 16, "num_experts": 6, "rope_parameters": _INTERLEAVED_ROPE},
        _QWEN_VISION | {"deepstack_visual_indexes": [0]},
    ),
    "qwen3.5": _with_tower(
        "qwen3_5", _QWEN3_5, _QWEN_VISION, targets=_DELTA_TARGETS, norm="linear_attn.norm"
    ),
    "qwen3.5-text": Family("qwen3_5_text", _QWEN3_5, _DELTA_TARGETS, norm="q_norm"),
    "gemma4-small": _with_tower("gemma4", _GEMMA4_SMALL, None, norm="per_layer_projection_norm"),
    "gemma4-small-text": Family(
        "gemma4_text", _GEMMA4_SMALL, _QV, "embed_tokens_per_layer", tasks=("embed",)
    ),
    "gemma4-large": _generator("gemma4_text", _GEMMA4_LARGE, ["k_proj"], norm="k_norm"),
    "gemma4-unified": _with_tower("gemma4_unified", _GEMMA4_LARGE, None),
    "qwen3.5-moe": _with_tower("qwen3_5_moe", _QWEN3_5 | _SHARED, _QWEN_VISION),
    "gemma4-moe": _with_tower(
        "gemma4",
        _GEMMA4_LARGE
        | {
            "enable_moe_block": True,
            "num_experts": 5,
            "top_k_experts": 2,
            "moe_intermediate_size": 40,
        },
        None,
        norm="post_feedforward_layernorm_2",
    ),
    # As in the real model, each expert's last matrix is square.
    "gpt-oss": _generator(
        "gpt_oss",
        _DECODER | _WINDOW | {"head_dim": 16, "intermediate_size": 64, "num_local_experts": 5},
    ),
    "qwen3-next": _generator(
        "qwen3_next",
        _QWEN3_5
        | _SHARED
        | {"mlp_only_layers": [1], "norm_topk_prob": False, "rope_parameters": None},
        ["in_proj_qkvz", "in_proj_ba"],
        norm="linear_attn.norm",
    ),
    "qwen4": Family(
        "qwen4_text", _QWEN4 | {"output_gate_type": "sigmoid"}, _QWEN4_TARGETS, norm="hc_norm"
    ),
    "qwen4-moe": _with_tower(
        "qwen4_moe", _QWEN4 | _SHARED, _QWEN_VISION, targets=_QWEN4_TARGETS, norm="k_layernorm"
    ),
    "nemotron": Family(
        "nemotron_h", _NEMOTRON, ["in_proj"], "embeddings", "mixer.norm", ("generate", "embed")
    ),
    "nemotron-latent": _generator(
        "nemotron_h",
        _NEMOTRON | {"moe_latent_size": 32, "use_bias": True, "time_step_limit": (0.02, 0.3)},
        ["in_proj", "fc1_latent_proj"],
        "embeddings",
        "norm_f",
    ),
    "granite4": _generator(
        "granitemoehybrid",
        _GRANITE4 | {"num_local_experts": 5, "tie_word_embeddings": True},
        ["in_proj", "out_proj"],
        norm="mamba.norm",
    ),
    "granite4-dense": Family(
        "granitemoehybrid",
        _GRANITE4 | {"num_local_experts": 0, "position_embedding_type": "rope"},
        ["in_proj"],
        tasks=("generate", "embed"),
    ),
    "lfm2": Family(
        "lfm2",
        _LFM | {"conv_bias": True, "block_multiple_of": 24},
        ["in_proj"],
        norm="k_layernorm",
        tasks=("generate", "embed"),
    ),
    "lfm2-moe": _generator(
        "lfm2_moe",
        _LFM | _ROUTED | {"num_experts": 5, "num_dense_layers": 1},
        ["in_proj"],
        norm="ffn_norm",
    ),
    "lfm3": _generator("lfm3", _LFM3, ["in_proj", "g_proj"], norm="post_ffn_norm"),
    "glm4.7-flash": Family(
        "glm4_moe_lite", _DEEPSEEK, _ABSORBED, norm="kv_a_layernorm", tasks=("generate", "embed")
    ),
    "deepseek-v3": Family("deepseek_v3", _GROUPED, _ABSORBED, norm="q_a_layernorm"),
    "deepseek-v2": _generator(
        "deepseek_v2",
        _GROUPED | {"q_lora_rank": None, "topk_method": "group_limited_greedy"},
        _ABSORBED,
    ),
    "youtu": Family(
        "youtu",
        # With a padding token, transformers zeroes its tied row as it loads.
        _LATENT | {"rope_interleave": False, "attention_bias": True, "pad_token_id": None},
        _ABSORBED,
        tasks=("generate",),
    ),
    "mistral4": _with_tower(
        "mistral3",
        _DEEPSEEK | {"model_type": "mistral4", "rope_parameters": _MINISTRAL3_ROPE},
        _VISION | {"model_type": "pixtral", "head_dim": 8},
        targets=_ABSORBED,
    ),
    "phi3": Family("phi3", _DECODER | {"sliding_window": 8}, ["qkv_proj"]),
    "phi3-longrope": _generator(
        "phi3",
        _DECODER
        | {
            "rope_parameters": _LONG_ROPE,
            "partial_rotary_factor": 0.75,
            "original_max_position_embeddings": 64,
        },
        ["gate_up_proj"],
    ),
    "gpt2": Family(
        "gpt2", _SIZES | {"scale_attn_by_inverse_layer_idx": True}, ["c_attn"], "wte", "ln_2"
    ),
    "bert": _encoder("bert", _ENCODER, ["query", "value"]),
    "roberta": _encoder("roberta", _ENCODER | {"type_vocab_size": 1}, ["query", "value"]),
    "xlm-roberta": _encoder("xlm-roberta", _ENCODER | {"type_vocab_size": 1}, ["key"]),
    "distilbert": _encoder(
        "distilbert", _SIZES | {"hidden_dim": 96}, ["q_lin", "v_lin"], norm="sa_layer_norm"
    ),
    "modernbert": _encoder("modernbert", _MODERN, ["Wqkv"], "tok_embeddings", "norm"),
    "modernbert-mean": Family(
        "modernbert",
        _MODERN
        | dict.fromkeys(["norm_bias", "attention_bias", "mlp_bias"], True)
        | {"classifier_pooling": "mean"},
        ["Wi"],
        "tok_embeddings",
        "mlp_norm",
        ("classify",),
    ),
}
MIXTURES = ["qwen3-moe", "mixtral", "qwen3.5-moe", "gemma4-moe", "gpt-oss"]
OTHER_MIXTURES = ["qwen3-next", "qwen4-moe", "nemotron", "nemotron-latent", "granite4", "lfm2-moe"]
OTHER_MIXTURES += ["glm4.7-flash", "deepseek-v3", "deepseek-v2", "mistral4"]
"""Their experts have the forms of those above, or lack some."""
CASES = [(name, task) for name, family in FAMILIES.items() for task in family.tasks]


def need_model_type(model_type):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    if model_type == "nemotron_h" and Version(transformers.__version__) < Version("5.25"):
        pytest.skip("before 5.25, transformers ignores Nemotron's time_step_limit")


def save_base(name, task, folder, model_class=None, **overrides):
    """Norms and biases are moved too: at their initial ones and zeros, dropping them would go
    unnoticed.
    """
    family = FAMILIES[name]
    need_model_type(family.model_type)
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family.model_type, **deepcopy(family.settings) | overrides
    )
    model = (model_class or auto_class(config, task)).from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * (0.1 if parameter.dim() == 1 else 0.02))
        for key, tensor in model.state_dict().items():
            if key.endswith("layer_scalar"):
                tensor.uniform_(0.5, 1.5)
            if key.endswith("gate_up_proj_bias"):  # so that gpt-oss's activation clamps
                tensor[:, ::7] += 7
            if key.endswith(("expert_bias", "e_score_correction_bias")):
                tensor.normal_(0, 0.1)
            if key.endswith("A_log"):  # as trained, some heads remember for long
                tensor.copy_(torch.linspace(-5, 1, len(tensor)))
    model.save_pretrained(folder)
    return Path(folder)


def auto_class(config, task):
    towered = any(
        family.tower for family in FAMILIES.values() if family.model_type == config.model_type
    )
    return (
        transformers.AutoModelForImageTextToText
        if towered and task == "generate"
        else AUTO_CLASSES[task]
    )


def open_base(base, task="generate", labels=None):
    head = {"num_labels": labels, "ignore_mismatched_sizes": True} if labels else {}
    model_class = auto_class(transformers.AutoConfig.from_pretrained(base), task)
    return model_class.from_pretrained(
        base, dtype=torch.float32, attn_implementation="eager", **head
    ).eval()


def save_trained(base, task, folder, seed, labels=None, **lora_config):
    """Returns PEFT's reading of the saved adapter."""
    torch.manual_seed(seed)
    config = LoraConfig(
        task_type="SEQ_CLS" if task == "classify" else None, **{"lora_alpha": 8} | lora_config
    )
    model = get_peft_model(open_base(base, task, labels), config)
    perturb(model)
    model.save_pretrained(folder)
    return PeftModel.from_pretrained(open_base(base, task, labels), folder).eval()


class Gaps(NamedTuple):
    adapter: str | None
    to_own: float
    """From the reference with the same adapter."""
    to_base: float
    largest: float
    """The worst single logprob, logit or vector of those that `to_own` averages."""


@dataclass(frozen=True)
class Case:
    name: str
    task: str
    base: Path
    references: dict
    """By adapter folder; None is the base."""

    def measure(self, driver, copies=1):
        """Run every adapter and the base in one batch.

        Gaps are mean logprobs or logits, or Euclidean distances.
        """
        adapters = {folder: folder and driver.load(folder) for folder in self.references}
        prompts = [random_prompt(21, 1), random_prompt(40, 2)]
        if self.task != "generate":
            prompts += [[5], [*random_prompt(3, 3), PAD, *random_prompt(9, 4), PAD]]
        work = [(prompt, folder) for prompt in prompts * copies for folder in adapters]
        if self.task == "generate":
            answers = driver.generate(
                [(p, adapters[f]) for p, f in work], max_tokens=4, prompt_logprobs=0
            )
        else:
            answers = driver.pool([(p, adapters[f], self._pooling(p)) for p, f in work])
        gaps = []
        for folder, reference in self.references.items():
            own = [
                answer for answer, (_, used) in zip(answers, work, strict=True) if used == folder
            ]
            to_own = np.array([self._gaps(answer, reference) for answer in own])
            to_base = np.array([self._gaps(answer, self.references[None]) for answer in own])
            gaps.append(
                Gaps(
                    folder and folder.name,
                    to_own[:, 0].mean(),
                    to_base[:, 0].mean(),
                    to_own[:, 1].max(),
                )
            )
        return gaps

    def assert_exact(self, driver):
        """Each adapter gives PEFT's answers, which the base does not."""
        for gaps in self.measure(driver):
            assert gaps.largest < 1e-4, gaps
            assert gaps.adapter is None or gaps.to_base > 0.02, gaps

    def _pooling(self, prompt):
        second = len(prompt) // 2 if self.name == "bert" else None
        return Pooling(use_activation=self.task == "embed", second_segment=second)

    @torch.no_grad()
    def _gaps(self, answer, reference):
        """The mean and the largest."""
        assert answer.last.error is None, answer.last.error
        if self.task == "generate":
            return answer.gap(reference), answer.largest_gap(reference)
        inputs, ours = {"input_ids": torch.tensor([answer.prompt])}, answer.last.pooled
        if (second := self._pooling(answer.prompt).second_segment) is not None:
            inputs["token_type_ids"] = (torch.arange(len(answer.prompt)) >= second).long()[None]
        output = reference(**inputs, attention_mask=torch.ones_like(inputs["input_ids"]))
        if self.task == "classify":
            logits = output.logits[0].numpy()
            gaps = np.abs(ours - logits) if ours.shape == logits.shape else np.array([np.inf])
            return gaps.mean(), gaps.max()
        hidden = output.last_hidden_state[0]
        pooled = hidden[-1] if FAMILIES[self.name].causal else hidden.mean(0)
        distance = np.linalg.norm(ours - (pooled / pooled.norm()).numpy())
        return distance, distance


def build_case(name, task, root, **overrides):
    return add_adapters(name, task, save_base(name, task, root / "base", **overrides), root)


def add_adapters(name, task, base, root):
    family = FAMILIES[name]
    # Before 0.22, PEFT's "all-linear" also takes DistilBERT's pre_classifier, and then cannot save
    # it.
    every_linear = r".*\.(\w+_lin|lin\d)" if name == "distilbert" else "all-linear"
    if family.model_type == "nemotron_h":  # PEFT refuses Mamba's out_proj there
        every_linear = r".*\.(in|[qkvo]|up|down)_proj"
    adapters = {
        "all": {"r": 8, "target_modules": every_linear},
        "few": {
            "r": 3,
            "target_modules": family.targets,
            "labels": 5 if task == "classify" else None,
        },
        "extras": {
            "r": 4,
            "target_modules": [*family.targets, family.embedding],
            "use_dora": True,
            "modules_to_save": [family.norm],
        },
    }
    references = {
        root / key: save_trained(base, task, root / key, seed, **settings)
        for seed, (key, settings) in enumerate(adapters.items())
    }
    return Case(name, task, base, {None: open_base(base, task)} | references)
