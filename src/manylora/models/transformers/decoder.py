import logging
import re
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from manylora.config.engine import PAGE_TOKENS
from manylora.errors import ConfigError
from manylora.kernels.interface import Spans
from manylora.layers import Attention, Batch, Head
from manylora.models.model import Model
from manylora.models.transformers import trace
from manylora.models.transformers.experts import (
    TransformersExperts,
    adopt_routers,
    prepare_experts,
    refuse_other_layouts,
)
from manylora.models.transformers.layers import (
    Binding,
    OtherTensors,
    TransformersAttention,
    TransformersHead,
    replacement_for,
)
from manylora.models.transformers.proof_kernels import ProofKernels
from manylora.models.transformers.trace import Unservable
from manylora.protocol import Task
from manylora.weights.context import LoadContext

logger = logging.getLogger(__name__)


class TransformersDecoder(Model):
    """Its modules are those of transformers' causal model, so checkpoints and adapters fit by the
    same names.
    """

    tasks = ("generate",)

    def __init__(self, config: Any, task: Task) -> None:
        try:
            model = _build(config)
            text = model.config.get_text_config()
            length = getattr(text, "max_position_embeddings", None)
            buffers = _compute_buffers(model)
            for module in model.modules():
                if getattr(module, "rope_type", None) in ("dynamic", "longrope"):
                    # It keeps its first frequencies; `check` makes sure that they suffice.
                    module.rope_type = "default"
            experts = prepare_experts(model)
            found = trace.trace(model, max(length or 0, trace.TOKENS))
            for (module, name), buffer in buffers.items():
                setattr(module, name, buffer)
            if not length or length < 0:
                raise Unservable("max_position_embeddings in its config")
            super().__init__(text, task)
            self._adopt(model, found, experts)
        except Unservable as missing:
            raise _refusal(config, f"it needs {missing}") from missing.__cause__

    def _adopt(
        self, model: Any, found: trace.Trace, experts: dict[nn.Module, TransformersExperts]
    ) -> None:
        self._theirs = (model,)
        self._binding = Binding()
        self._renamings = _renamings(model)
        # Such as a drafter's layer. The same pattern may name a real layer of a deeper model.
        self._ignored = [*(model._keys_to_ignore_on_load_unexpected or ())]
        self._owners = tuple({name.rpartition(".")[0] + "." for name in model.state_dict()})
        self.backbone = model.base_model_prefix  # type: ignore[misc]
        vocabulary = model.get_input_embeddings()
        head = model.get_output_embeddings()
        if type(head) is not nn.Linear or dict(model.named_children()).get("lm_head") != head:
            raise Unservable("a head that is more than one linear layer named lm_head")
        if head.out_features != len(vocabulary.weight):
            raise Unservable("a head and an embedding with different vocabularies")
        if model.config is not self.config:
            self._drop_towers(model, found)
        ours: dict[nn.Module, Any] = {
            head: TransformersHead(),
            **experts,
            **adopt_routers(model, experts),
        }
        for module, shapes in found.inputs.items():
            if module not in ours and (
                layer := replacement_for(module, shapes, module is vocabulary)
            ):
                ours[module] = layer
        for parent in list(model.modules()):
            parent._modules.update(
                {name: ours[child] for name, child in parent._modules.items() if child in ours}
            )
        for module, call in found.attention.items():
            module.attend = ours[module] = TransformersAttention(call)
        self._replacements = list(ours.values())
        for layer in self._replacements:
            layer.binding = self._binding
        self._modules.update(
            {name: child for name, child in model.named_children() if name != "lm_head"}
        )
        self.lm_head = Head(
            head.in_features,
            head.out_features,
            bias=head.bias is not None,
            resizes="vocabulary",
            tied_to=ours[vocabulary] if head.weight is vocabulary.weight else None,
            multiplier=found.logit_scale,
            soft_cap=found.logit_cap,
        )
        self.other_tensors = OtherTensors(model)

    def _drop_towers(self, model: Any, found: trace.Trace) -> None:
        for prefix, parent in ("", model), (f"{self.backbone}.", model.base_model):
            for name, child in list(parent.named_children()):
                if not any(module in found.inputs for module in child.modules()):
                    self.unused += (prefix + name,)
                    setattr(parent, name, None)

    def rename(self, key: str) -> str | None:
        from transformers.core_model_loading import rename_source_key

        name = rename_source_key(key, self._renamings, [])[0]
        if not name.startswith(self._owners) and any(
            re.search(each, name) for each in self._ignored
        ):
            return None
        return super().rename(name)

    def forward(self, batch: Batch) -> Tensor:
        return self._run(batch, batch.positions)

    def _run(self, batch: Batch, positions: Tensor | None) -> Tensor:
        binding = self._binding
        binding.batch = batch
        try:
            trace.call(self._theirs[0], batch.token_ids, positions)
            return binding.hidden.flatten(0, -2)
        finally:
            binding.batch = binding.hidden = None

    def check(self, context: LoadContext) -> None:
        if context.ranks.size > 1:
            raise _refusal(self.config, "tensor parallelism needs a built-in family")
        rope = getattr(self.config, "rope_parameters", None) or {}
        trained = rope.get("original_max_position_embeddings") or self.max_positions
        if rope.get("rope_type") in ("dynamic", "longrope") and context.max_positions > trained:
            raise _refusal(
                self.config, f"its RoPE changes beyond {trained} tokens, so --max-model-len cannot"
            )
        try:
            ours, theirs = self._prove(context)
        except (AttributeError, RuntimeError, TypeError) as error:
            raise _refusal(
                self.config, f"it uses its layers in a way that ours do not allow ({error!r})"
            ) from error
        gap = float(((ours - theirs).norm(dim=1) / theirs.norm(dim=1)).mean())
        if not gap < (1e-3 if context.dtype == torch.float32 else 0.1):
            raise _refusal(
                self.config,
                f"in a batch or in steps it gives other states than alone (off by {gap:.1%})",
            )
        logger.info(
            "Serving %s with transformers' own code, which agrees with itself to %.1e",
            self.config.model_type,
            gap,
        )

    def _prove(self, context: LoadContext) -> tuple[Tensor, Tensor]:
        """Two sequences together and in two steps, and each alone with transformers' attention,
        masks and positions.
        """
        length = min(PAGE_TOKENS, context.max_positions)
        device = context.device
        generator = torch.Generator().manual_seed(0)
        ids = (
            torch.randint(self.lm_head.outputs // 2, (2, length), generator=generator).to(device)
            + 3
        )
        like = context.put(torch.empty(0))
        for layer in self._replacements:
            layer.weight = like  # some code asks a weight for its dtype
            if isinstance(layer, Attention):
                cache = like.new_empty(
                    2, 2 * PAGE_TOKENS, layer.weights.kv_heads, layer.weights.head_size
                )
                layer.use_state([cache], torch.arange(2, device=device)[:, None])

        def batch(rows: list[int], start: int, stop: int) -> Batch:
            spans = Spans(
                np.array(rows), np.full(len(rows), start), np.full(len(rows), stop - start), ()
            )
            positions = torch.from_numpy(spans.positions).to(device)
            return Batch(
                ids[rows, start:stop].flatten(),
                positions,
                positions * 0,
                ProofKernels(spans, positions),
            )

        steps = [
            self(batch([0, 1], *part)).unflatten(0, (2, -1))
            for part in ((0, length // 2), (length // 2, length))
        ]
        config = self._theirs[0].config
        config._attn_implementation = "eager"
        alone = [self._run(batch([row], 0, length), None) for row in (0, 1)]
        config._attn_implementation = trace.IMPLEMENTATION
        return torch.cat(steps, 1).flatten(0, 1).float(), torch.cat(alone).float()


def _build(config: Any) -> Any:
    from transformers import AutoModelForCausalLM

    trace.register()
    try:
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(
                deepcopy(config), dtype=torch.float32, attn_implementation="eager"
            )
    except Exception as error:  # transformers raises many kinds
        raise Unservable(
            f"more than transformers can build from its config here ({error!r})"
        ) from error
    model.config._attn_implementation = trace.IMPLEMENTATION
    return model.eval()


def _compute_buffers(model: Any) -> dict[tuple[nn.Module, str], Tensor]:
    """Tables such as RoPE's frequencies are in no checkpoint.

    The model stays on the meta device.
    """
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device="cpu"))
    model.initialize_weights()
    buffers = {
        (module, name): each
        for module in model.modules()
        for name, each in module.named_buffers(recurse=False)
    }
    for (module, name), buffer in buffers.items():
        setattr(module, name, buffer.to("meta"))
    return buffers


def _renamings(model: Any) -> list[Any]:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    conversions = get_model_conversion_mapping(model)
    refuse_other_layouts(conversions)
    return [each for each in conversions if isinstance(each, WeightRenaming)]


def _refusal(config: Any, cause: str) -> ConfigError:
    return ConfigError(
        f"A {config.model_type} model cannot be served exactly through transformers' code: "
        f"{cause}. Serve another model, or add this one with ModelRegistry.register_model."
    )
