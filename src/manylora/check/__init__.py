"""`manylora check`: does an adapter apply, and give what PEFT gives?"""

ENGINE_SETTINGS = (
    "revision",
    "runner",
    "convert",
    "hf_overrides",
    "trust_remote_code",
    "dtype",
    "quantization",
    "quantize_experts",
    "original_model",
    "ignore_rescaling",
    "device",
    "max_adapter_bytes",
)
