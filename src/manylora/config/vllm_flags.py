"""The one list of vLLM's settings that manylora does not have, and what becomes of each."""

import argparse
import logging
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from manylora.config.flags import add_flag
from manylora.errors import ConfigError

logger = logging.getLogger(__name__)


class VllmFlag(NamedTuple):
    """Without a cure, the flag changes no result and is ignored. With one, it is refused."""

    cure: str | None = None
    neutral: Any = None
    """The value at which a refused flag does nothing, and so is accepted."""
    is_switch: bool = False
    many: bool = False
    aliases: tuple[str, ...] = ()


_SWITCH = VllmFlag(is_switch=True)
_VALUE = VllmFlag()

ENGINE_FLAGS = MappingProxyType(
    {
        "enable_lora": _SWITCH,
        "fully_sharded_loras": _SWITCH,
        "enable_lora_bias": _SWITCH,
        "enable_lora_embedding_modules": _SWITCH,
        "specialize_active_lora": _SWITCH,
        "enable_tower_connector_lora": _SWITCH,
        "enable_mixed_moe_lora_format": _SWITCH,
        "enable_moe_shared_loras": _SWITCH,
        "enable_chunked_prefill": _SWITCH,
        "async_scheduling": _SWITCH,
        "disable_custom_all_reduce": _SWITCH,
        "disable_async_output_proc": _SWITCH,
        "disable_cascade_attn": _SWITCH,
        "use_v2_block_manager": _SWITCH,
        "disable_log_requests": _SWITCH,
        "use_tqdm_on_load": _SWITCH,
        "worker_use_ray": _SWITCH,
        "engine_use_ray": _SWITCH,
        "skip_mm_profiling": _SWITCH,
        "disable_chunked_mm_input": _SWITCH,
        "disable_mm_preprocessor_cache": _SWITCH,
        "interleave_mm_strings": _SWITCH,
        "trust_request_mm_kwargs": _SWITCH,
        "max_loras": _VALUE,
        "max_lora_rank": _VALUE,
        "max_cpu_loras": _VALUE,
        "max_lora_cls_labels": _VALUE,
        "max_expert_lora_rank": _VALUE,
        "lora_extra_vocab_size": _VALUE,
        "lora_split_k_reduction": _VALUE,
        "swap_space": _VALUE,
        "block_size": _VALUE,
        "guided_decoding_backend": _VALUE,
        "distributed_executor_backend": _VALUE,
        "data_parallel_backend": _VALUE,
        "max_seq_len_to_capture": _VALUE,
        "num_scheduler_steps": _VALUE,
        "scheduling_policy": _VALUE,
        "preemption_mode": _VALUE,
        "prefix_caching_hash_algo": _VALUE,
        "max_parallel_loading_workers": _VALUE,
        "tokenizer_pool_size": _VALUE,
        "attention_backend": _VALUE,
        "max_log_len": _VALUE,
        "collect_detailed_traces": VllmFlag(many=True),
        "mm_processor_cache_type": _VALUE,
        "mm_shm_cache_max_object_size_mb": _VALUE,
        "mm_encoder_tp_mode": _VALUE,
        "mm_encoder_attn_backend": _VALUE,
        "mm_hasher_algorithm": _VALUE,
        "mm_tensor_ipc": _VALUE,
        "compilation_config": VllmFlag(aliases=("-cc", "-O")),
        "cuda_graph_sizes": VllmFlag(many=True),
        "lora_dtype": VllmFlag("adapters compute in the model's dtype", neutral="auto"),
        "lora_target_modules": VllmFlag("an adapter is always applied whole", many=True),
        "long_lora_scaling_factors": VllmFlag("set the RoPE scaling with hf_overrides"),
        "rope_scaling": VllmFlag("set it with hf_overrides"),
        "rope_theta": VllmFlag("set it with hf_overrides"),
        "disable_sliding_window": VllmFlag(
            "set sliding_window with hf_overrides", neutral=False, is_switch=True
        ),
        "default_mm_loras": VllmFlag("name the adapter in each request"),
        "media_io_kwargs": VllmFlag("transparent pixels are put on white, and video is not read"),
        "video_pruning_rate": VllmFlag("video is not read", neutral=0),
        "enable_mm_embeds": VllmFlag("send the images themselves", neutral=False, is_switch=True),
        "mm_encoder_only": VllmFlag(
            "each replica runs its own vision tower", neutral=False, is_switch=True
        ),
        "enable_prompt_embeds": VllmFlag(
            "prompts are text or token ids", neutral=False, is_switch=True
        ),
        "pipeline_parallel_size": VllmFlag("use tensor_parallel_size", neutral=1, aliases=("-pp",)),
        "enable_expert_parallel": VllmFlag(
            "use tensor_parallel_size", neutral=False, is_switch=True
        ),
        "cpu_offload_gb": VllmFlag(
            "use tensor_parallel_size for a model that does not fit", neutral=0
        ),
        "tokenizer_mode": VllmFlag("tokenizers come from transformers", neutral="auto"),
        "config_format": VllmFlag("configs come from transformers", neutral="auto"),
        "logits_processors": VllmFlag(
            "use logit_bias, allowed_token_ids or structured output", many=True
        ),
        "structured_outputs_config": VllmFlag(
            "set whitespace options in each request's structured_outputs"
        ),
        "enable_sleep_mode": VllmFlag(
            "the engine keeps its memory, so give the trainer a GPU of its own",
            neutral=False,
            is_switch=True,
        ),
        "kv_transfer_config": VllmFlag("each replica keeps its own KV cache"),
    }
)

SERVER_FLAGS = MappingProxyType(
    {
        "enable_auto_tool_choice": _SWITCH,
        "enable_offline_docs": _SWITCH,
        "enable_prompt_tokens_details": _SWITCH,
        "enable_request_id_headers": _SWITCH,
        "enable_tokenizer_info_endpoint": _SWITCH,
        "disable_frontend_multiprocessing": _SWITCH,
        "api_server_count": _VALUE,
        "allowed_methods": _VALUE,
        "allowed_headers": _VALUE,
        "tool_parser_plugin": VllmFlag("name a built-in format with --tool-call-parser"),
        "response_role": VllmFlag("replies have the role assistant", neutral="assistant"),
        "middleware": VllmFlag("put a proxy in front"),
    }
)


def add_vllm_flags(parser: Any, flags: Mapping[str, VllmFlag]) -> None:
    """Let a parser or a group accept these flags, without listing them in --help."""
    for name, flag in flags.items():
        options: dict[str, Any] = {"help": argparse.SUPPRESS}
        if flag.is_switch:
            options["type"] = bool
        if flag.many:
            options["nargs"] = "+"
        add_flag(parser, name, *flag.aliases, **options)


def check_vllm_flags(values: Mapping[str, Any], flags: Mapping[str, VllmFlag]) -> None:
    """Refuse those of the given flags that would change results, and log the rest in one line."""
    ignored = []
    for name, flag in flags.items():
        value = values.get(name)
        if value is None:
            continue
        if flag.cure is None:
            ignored.append(name)
        elif value != flag.neutral and str(value).lower() != str(flag.neutral).lower():
            dashed = name.replace("_", "-")
            raise ConfigError(f"{name}={value!r} (--{dashed}) is not supported; {flag.cure}.")
    if ignored:
        logger.warning("Not needed by manylora, and ignored: %s.", ", ".join(sorted(ignored)))
