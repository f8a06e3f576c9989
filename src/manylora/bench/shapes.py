"""The configs of the built-in shapes, which run with random weights."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from manylora.bench.pictures import with_qwen3_5_tower


def _shape(
    model_type: str, hidden: int, inner: int, layers: int, heads: int, vocab: int
) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "vocab_size": vocab,
    }


def _experts(count: int, top: int, width: int) -> dict[str, Any]:
    return {"num_experts": count, "num_experts_per_tok": top, "moe_intermediate_size": width}


_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "num_key_value_heads": 8,
    "max_position_embeddings": 16384,
    "rope_theta": 500000.0,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
}
_QWEN3 = _LLAMA | {
    "architectures": ["Qwen3ForCausalLM"],
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
}
_QWEN3_MOE = _LLAMA | {
    "architectures": ["Qwen3MoeForCausalLM"],
    "num_key_value_heads": 4,
    "head_dim": 128,
    "norm_topk_prob": True,
}
_QWEN3_5 = {
    "architectures": ["Qwen3_5ForCausalLM"],
    "num_key_value_heads": 4,
    "torch_dtype": "bfloat16",
}
_QWEN3_5_9B = _QWEN3_5 | _shape("qwen3_5_text", 4096, 12288, 32, 16, 248320)
_TINY_QWEN3_5 = _QWEN3_5 | _shape("qwen3_5_text", 64, 96, 4, 4, 512)
_GEMMA4 = {
    "architectures": ["Gemma4ForCausalLM"],
    "num_key_value_heads": 16,
    "num_global_key_value_heads": 4,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "sliding_window": 1024,
    "final_logit_softcapping": 30.0,
    "torch_dtype": "bfloat16",
}
_GEMMA4_E4B = _shape("gemma4_text", 2560, 10240, 42, 8, 262144) | {
    "architectures": ["Gemma4ForCausalLM"],
    "num_key_value_heads": 2,
    "num_kv_shared_layers": 18,
    "sliding_window": 512,
    "final_logit_softcapping": 30.0,
    "torch_dtype": "bfloat16",
}
# The sizes are the defaults of transformers' Glm4MoeLiteConfig, which are GLM-4.7-Flash's.
_GLM_FLASH = _shape("glm4_moe_lite", 2048, 10240, 47, 20, 154880) | {
    "architectures": ["Glm4MoeLiteForCausalLM"],
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1536,
    "q_lora_rank": 768,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 192,
    "qk_rope_head_dim": 64,
    "v_head_dim": 256,
    "rope_theta": 1e6,
    "torch_dtype": "bfloat16",
}
_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
_FP8_BLOCKS = _FP8 | {"weight_block_size": [128, 128]}
_QWEN3_5_MOE = _shape("qwen3_5_moe_text", 2048, 0, 40, 16, 248320) | _experts(256, 8, 512)
_QWEN3_5_MOE |= {
    "architectures": ["Qwen3_5MoeForCausalLM"],
    "quantization_config": _FP8_BLOCKS | {"modules_to_not_convert": ["in_proj_a", "in_proj_b"]},
    "torch_dtype": "bfloat16",
}
# No config of Qwen4-35B-A3B was seen. These are Qwen3.5-35B-A3B's sizes, with the streams and the
# indexer of Qwen3.8-Flash-Next.
_QWEN4 = _shape("qwen4_moe_text", 2048, 0, 40, 16, 248320) | _experts(256, 8, 512)
_QWEN4 |= {
    "architectures": ["Qwen4MoeForCausalLM"],
    "indexer_head_dim": 128,
    "quantization_config": _FP8_BLOCKS,
    "partial_rotary_factor": 0.25,
    "torch_dtype": "bfloat16",
}
# The sizes of NVIDIA-Nemotron-3-Nano-30B-A3B's config, as third parties quote it.
_NEMOTRON = _shape("nemotron_h", 2688, 1856, 52, 32, 131072) | {
    "architectures": ["NemotronHForCausalLM"],
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "num_key_value_heads": 2,
    "mamba_num_heads": 64,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
    "routed_scaling_factor": 2.5,
    "max_position_embeddings": 262144,
    "torch_dtype": "bfloat16",
}
_BERT = {
    "architectures": ["BertForSequenceClassification"],
    "id2label": {"0": "score"},
    "max_position_embeddings": 512,
}
SHAPES: Mapping[str, Mapping[str, Any]] = MappingProxyType(
    {
        "llama-3.1-8b": _LLAMA | _shape("llama", 4096, 14336, 32, 32, 128256),
        "llama-3.1-70b-fp8": _LLAMA
        | _shape("llama", 8192, 28672, 80, 64, 128256)
        | {"quantization_config": _FP8},
        "llama-3.2-1b": _LLAMA
        | _shape("llama", 2048, 8192, 16, 32, 128256)
        | {"tie_word_embeddings": True},
        "qwen3-0.6b": _QWEN3 | _shape("qwen3", 1024, 3072, 28, 16, 151936),
        "qwen3-8b": _QWEN3
        | _shape("qwen3", 4096, 12288, 36, 32, 151936)
        | {"tie_word_embeddings": False},
        "qwen3-4b": _QWEN3 | _shape("qwen3", 2560, 9728, 36, 32, 151936),
        "bert-base": _BERT | _shape("bert", 768, 3072, 12, 12, 30522),
        "qwen3-30b-a3b": _QWEN3_MOE
        | _shape("qwen3_moe", 2048, 6144, 48, 32, 151936)
        | _experts(128, 8, 768),
        "qwen3.5-9b": _QWEN3_5_9B,
        "qwen3.5-9b-vision": with_qwen3_5_tower(
            _QWEN3_5_9B, depth=27, hidden_size=1152, intermediate_size=4304, num_heads=16
        ),
        "qwen3.5-35b-a3b-fp8": _QWEN3_5_MOE,
        "gemma-4-e4b": _GEMMA4_E4B,
        "gemma-4-31b": _GEMMA4 | _shape("gemma4_text", 5376, 21504, 60, 32, 262144),
        "qwen4-35b-a3b-fp8": _QWEN4,
        "nemotron-3-nano": _NEMOTRON,
        "glm-4.7-flash": _GLM_FLASH,
        "tiny": _LLAMA | _shape("llama", 128, 192, 2, 2, 512) | {"num_key_value_heads": 1},
        "tiny-moe": _QWEN3_MOE | _shape("qwen3_moe", 128, 192, 2, 4, 512) | _experts(8, 2, 64),
        "tiny-vision": with_qwen3_5_tower(
            _TINY_QWEN3_5, depth=1, hidden_size=32, intermediate_size=48, num_heads=2
        ),
        "tiny-bert": _BERT | _shape("bert", 128, 192, 2, 2, 512),
    }
)
