"""An adapter in memory, written as the files that PEFT would save."""

import json
from collections.abc import Mapping
from typing import Any

from manylora.errors import RequestError
from manylora.sources.layout import ADAPTER_CONFIG
from manylora.sources.upload import Upload

_WEIGHTS = "adapter_model.safetensors"


def write_adapter(
    tensors: Mapping[str, Any], config: Any, files: Mapping[str, bytes | str], upload: Upload
) -> None:
    # It imports torch, which a caller with tensors has done already.
    from safetensors.torch import save

    settings = config.to_dict() if hasattr(config, "to_dict") else config
    if not isinstance(settings, Mapping):
        raise RequestError(
            f"config must be a LoraConfig or a dict, not {type(config).__name__}.", "config"
        )
    try:
        # PEFT keeps names in sets.
        text = json.dumps(dict(settings), indent=2, sort_keys=True, default=sorted)
    except (TypeError, ValueError) as error:
        raise RequestError(f"config cannot be written as JSON: {error}.", "config") from None
    is_mapping = isinstance(tensors, Mapping)
    if not is_mapping or not all(hasattr(tensor, "detach") for tensor in tensors.values()):
        message = "tensors must map names to torch tensors, as get_peft_model_state_dict does."
        raise RequestError(message, "tensors")
    try:
        on_host = {name: tensor.detach().cpu().contiguous() for name, tensor in _untied(tensors)}
        weights = save(on_host, {"format": "pt"})
    except (RuntimeError, ValueError, TypeError, KeyError) as error:
        raise RequestError(
            f"tensors must be whole and dense; gather any shards first ({error}).", "tensors"
        ) from None
    contents: list[tuple[str, bytes | str]] = [
        (ADAPTER_CONFIG, text),
        (_WEIGHTS, weights),
        *files.items(),
    ]
    for name, content in contents:
        data = content.encode() if isinstance(content, str) else content
        upload.add(name, len(data), [data])


def _untied(tensors: Mapping[str, Any]) -> list[tuple[str, Any]]:
    """Copy tensors that share memory, as a tied embedding and head do: safetensors refuses them."""
    seen: set[int] = set()
    found = []
    for name, tensor in tensors.items():
        storage = tensor.untyped_storage().data_ptr()
        found.append((name, tensor.clone() if storage in seen else tensor))
        seen.add(storage)
    return found
