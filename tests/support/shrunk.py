"""A small config for any of transformers' causal model types, with its own defaults wherever they
are not sizes.
"""

import transformers

LAYERS = 4
"""Patterns of layer types often repeat after four."""
_SIZES = {
    "vocab_size": 259,
    ("hidden_size", "n_embd", "d_model", "word_embed_proj_dim", "embedding_size"): 64,
    ("intermediate_size", "ffn_dim", "n_inner", "ffn_hidden_size", "dff", "decoder_ffn_dim"): 96,
    ("moe_intermediate_size", "shared_expert_intermediate_size", "shared_intermediate_size"): 32,
    ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers"): LAYERS,
    ("num_attention_heads", "n_head", "n_heads", "attention_heads", "decoder_attention_heads"): 4,
    ("num_key_value_heads", "linear_num_key_heads"): 2,
    ("num_experts", "num_local_experts", "n_routed_experts", "linear_num_value_heads"): 4,
    ("num_experts_per_tok", "experts_per_token"): 2,
    (
        "head_dim",
        "v_head_dim",
        "linear_key_head_dim",
        "linear_value_head_dim",
        "hidden_size_per_layer_input",
    ): 16,
    ("sliding_window", "attention_chunk_size", "rotary_dim"): 8,
    ("max_position_embeddings", "n_positions"): 128,
    "vocab_size_per_layer_input": 259,
    "global_head_dim": 32,
    "initializer_range": 0.1,
    "pad_token_id": 1,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
SIZES = {
    name: size
    for names, size in _SIZES.items()
    for name in ([names] if isinstance(names, str) else names)
}
_ALSO_WHEN_UNSET = {"num_key_value_heads", "head_dim"}
_DERIVED = {
    "layer_types",
    "per_layer_config",
    "mlp_layer_types",
    "no_rope_layers",
    "transformers_version",
}
_TOWER = {"num_hidden_layers": 1, "depth": 1}


def _shrink(fields):
    small = {name: value for name, value in fields.items() if name not in _DERIVED}
    layers = fields.get("num_hidden_layers")
    for name, value in small.items():
        if name in SIZES and (value or name in _ALSO_WHEN_UNSET) and not isinstance(value, bool):
            small[name] = (
                [SIZES[name]] * LAYERS
                if isinstance(value, list) and len(value) == layers
                else SIZES[name]
            )
        elif isinstance(value, dict) and name.endswith("_config"):
            small[name] = _shrink(value) | ({} if name == "text_config" else _TOWER)
        elif isinstance(value, list) and len(value) == layers:
            small[name] = value[:LAYERS]
    return small


def shrunk_config(model_type, **settings):
    default = transformers.AutoConfig.for_model(model_type)
    return type(default).from_dict(_shrink(default.to_dict()) | settings)
