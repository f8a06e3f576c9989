"""What a transformers model does, learnt from one pass on the meta device, where it can read no
value.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

IMPLEMENTATION = "manylora"
TOKENS = 37
"""Unlike any count of heads, so that the axis of tokens can be told by its size."""

_WITHOUT_EFFECT = frozenset(
    {
        "dropout",
        "sliding_window",
        "position_ids",
        "cache_position",
        "is_causal",
        "logits_to_keep",
        "return_dict",
    }
)
_MISSING_PARTS = {
    "Mamba": "Mamba layers",
    "DeltaNet": "its kind of linear attention",
    "DeltaAttention": "its kind of linear attention",
    "LinearAttention": "its kind of linear attention",
    "LightningAttention": "its kind of linear attention",
    "Rwkv": "RWKV layers",
    "LSTM": "LSTM layers",
    "Recurrent": "recurrent layers",
    "Indexer": "sparse attention with an indexer",
    "Conv1d": "convolutions over tokens",
}
"""By a word in a module's class name."""


class Unservable(Exception):
    """Its message completes "it needs ..."."""


class AttentionCall(NamedTuple):
    heads: int
    kv_heads: int
    size: int
    scale: float | None
    window: int | None
    soft_cap: float | None


@dataclass
class Trace:
    attention: dict[nn.Module, AttentionCall] = field(default_factory=dict)
    inputs: dict[nn.Module, set[torch.Size | None]] = field(default_factory=dict)
    """The shapes that each module that ran was given, or None for anything but one tensor."""
    logit_scale: float = 1.0
    logit_cap: float | None = None


class MaskRule(NamedTuple):
    """Stands in for a mask: whether a query sees a key, by batch, head and their positions."""

    sees: Callable[..., Tensor]


class NoPadding(Tensor):
    """An attention mask of ones, which says so without a read from the device.

    Hybrid models ask whether the mask is all ones, for their recurrent layers, even if a checkpoint
    has none.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    __hash__ = Tensor.__hash__

    def __eq__(self, other: Any) -> Tensor:  # type: ignore[override]
        if isinstance(other, int) and other == 1:
            return torch.ones(self.shape, dtype=torch.bool, device="cpu")
        return super().__eq__(other)


def register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(
        IMPLEMENTATION, lambda module, *args, **options: module.attend(*args, **options)
    )
    AttentionMaskInterface.register(
        IMPLEMENTATION, lambda mask_function, **_: MaskRule(mask_function)
    )


def call(model: nn.Module, token_ids: Tensor, positions: Tensor | None) -> Any:
    """One row of tokens, with no cache of transformers' own."""
    ids = token_ids.long()[None]
    position_ids = None if positions is None else positions.long()[None]
    # Without one, transformers searches the positions on the host.
    mask = torch.ones_like(ids).as_subclass(NoPadding)
    return model(input_ids=ids, position_ids=position_ids, attention_mask=mask, use_cache=False)


def trace(model: Any, length: int) -> Trace:
    """`length` is the longest sequence. The model's tensors are all on the meta device."""
    _refuse_known_parts(model)
    found = Trace()
    head = model.get_output_embeddings()
    ramp = torch.logspace(-3, 6, 28, dtype=torch.float64)

    def record(module: nn.Module, args: tuple, options: dict) -> None:
        plain = len(args) == 1 and not options and isinstance(args[0], Tensor)
        found.inputs.setdefault(module, set()).add(args[0].shape if plain else None)

    hooks = [
        module.register_forward_pre_hook(record, with_kwargs=True) for module in model.modules()
    ]
    hooks.append(head.register_forward_hook(lambda *_: ramp.clone()[None, None]))
    for module in model.modules():
        module.attend = partial(_record_attention, found, module, length)
    try:
        tokens = torch.zeros(TOKENS, device="meta")
        logits = call(model, tokens, tokens).logits.flatten().double()
    except Unservable:
        raise
    except Exception as error:
        if "meta" in str(error).lower():
            raise Unservable(
                "to read tensors on the host in every step, which no CUDA graph can replay"
            ) from error
        raise Unservable(
            f"attention or masks of its own, beside transformers' interface ({error!r})"
        ) from error
    finally:
        for hook in hooks:
            hook.remove()
        for module in model.modules():
            vars(module).pop("attend", None)
    if not found.attention:
        raise Unservable("attention of its own, beside transformers' interface")
    found.logit_scale, found.logit_cap = _fit_logits(ramp, logits)
    return found


def _refuse_known_parts(model: Any) -> None:
    names = {type(module).__name__ for module in model.get_decoder().modules()}
    for word, part in _MISSING_PARTS.items():
        if any(word in name for name in names):
            raise Unservable(part)
    if vars(model.config).get("kv_lora_rank"):
        raise Unservable("latent attention, which only the built-in families have")


def _record_attention(
    found: Trace, module: nn.Module, length: int, query: Tensor, key: Tensor, value: Tensor,
    attention_mask: Any = None,
    scaling: float | None = None, softcap: float | None = None, **options: Any,
) -> tuple[Tensor, None]:  # fmt: skip
    given = {name for name, option in options.items() if option is not None and option is not False}
    unknown = given - _WITHOUT_EFFECT
    if unknown:
        raise Unservable(f"attention that takes {', '.join(sorted(unknown))}")
    if (
        key.shape != value.shape
        or query.shape[::2] != (1, TOKENS)
        or key.shape[2] != TOKENS
        or key.shape[3] % 2
    ):
        raise Unservable("attention whose keys and values differ in size, or are not one a token")
    if module in found.attention:
        raise Unservable("to attend more than once in a layer")
    shape = query.shape[1], key.shape[1], key.shape[3]
    found.attention[module] = AttentionCall(
        *shape, scaling, _window(attention_mask, length), softcap
    )
    return query.transpose(1, 2).contiguous(), None


def _window(mask: Any, length: int) -> int | None:
    if not isinstance(mask, MaskRule):
        raise Unservable("an attention mask of its own making")
    keys = torch.arange(length)
    zero = torch.zeros((), dtype=torch.long)
    queries = torch.tensor([0, length // 3, length // 2 + 1, length - 2, length - 1])[:, None]
    seen = mask.sees(zero, zero, queries, keys[None]).expand(len(queries), length)
    window = int(seen[-1].sum()) - 1
    if seen[0, 1]:
        raise Unservable("bidirectional attention")
    if not torch.equal(seen, (keys <= queries) & (keys >= queries - window)):
        raise Unservable("attention in chunks, or under another mask than a causal or sliding one")
    return window if window < length - 1 else None


def _fit_logits(ramp: Tensor, logits: Tensor) -> tuple[float, float | None]:
    if logits.shape == ramp.shape:
        scale = float(logits[0] / ramp[0])
        cap = float(logits[-1])
        if torch.allclose(logits, ramp * scale, 1e-5):
            return scale, None
        if torch.allclose(logits, (ramp * scale / cap).tanh() * cap, 1e-5):
            return scale, cap
    raise Unservable("to do more to its logits than scale and cap them")
