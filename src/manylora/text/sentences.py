"""How a sentence-transformers folder turns inputs into tokens.

Each field is applied, harmless, or refused.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from manylora.text.chat import ChatOptions

_OUTPUTS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
    "text-generation": ("logits", "causal_logits"),
    "any-to-any": ("logits", "causal_logits"),
}
"""By transformer_task: what is read from the model, and its name from then on."""
_SIMILARITIES = ("cosine", "dot", "euclidean", "manhattan")
_CONTENT_FORMATS = {"flat": "string", "structured": "openai", "auto": "inferred"}
# The first three are applied to the pooled output, by the engine.
_HARMLESS_IN_MODEL = (
    "activation_fn",
    "truncate_dim",
    "model_type",
    "__version__",
    "keep_in_fp32_modules",
)
_HARMLESS_IN_LOADING = (
    "attn_implementation",
    "dtype",
    "torch_dtype",
    "device_map",
    "trust_remote_code",
    "use_cache",
)
_HARMLESS_IN_TOKENIZING = (
    "padding",
    "padding_side",
    "pad_to_multiple_of",
    "return_tensors",
    "logits_to_keep",
)
_TRUNCATIONS = (None, True, False, "longest_first", "do_not_truncate")


@dataclass(frozen=True, kw_only=True)
class Sentences:
    messages: ChatOptions | None = None
    """Each input is rendered through the chat template, with its prompt as the system message."""
    has_processor: bool = False
    """A multimodal model's processor adds special tokens to a rendered input, unless it has BOS."""
    restores_suffix: bool = True
    """A rendered input that is cut keeps the template's closing tokens."""
    add_special_tokens: bool = True
    lengths: Mapping[str, int] = field(default_factory=dict)
    """What an input is cut to, by the name of its prompt."""
    similarity: str = "cosine"
    image_keywords: Mapping[str, Any] = field(default_factory=dict)
    """What the image processor is called with."""
    unsupported: tuple[str, ...] = ()
    """Fields that would change the output, and are not implemented."""

    def problem(self) -> str | None:
        if not self.unsupported:
            return None
        return (
            f"{'; '.join(self.unsupported[:5])}: not implemented, and may change the output. "
            "Run it with sentence-transformers, or remove what has no effect on inference."
        )


class _Fields:
    """An object in a config file, which notes the fields that nothing has taken."""

    def __init__(self, place: str, values: Any, refused: list[str]) -> None:
        if not isinstance(values, dict | None):
            raise ValueError(f"{place} must be an object")
        self._place = place
        self._refused = refused
        self.rest = dict(values or {})

    def take(self, name: str) -> Any:
        return self.rest.pop(name, None)

    def within(self, name: str) -> "_Fields":
        return _Fields(f"{self._place}: {name}", self.take(name), self._refused)

    def one_of(self, name: str, known: tuple[Any, ...]) -> Any:
        """Take a field that must be among the known values. The first is its default."""
        value = self.take(name)
        if value is None:
            return known[0]
        if value not in known:
            self._refused.append(f"{self._place}: {name} = {value!r:.100}")
            return known[0]
        return value

    def length(self, name: str) -> int | None:
        value = self.take(name)
        if value is None:
            return None
        if not isinstance(value, int | float) or not value >= 1:
            raise ValueError(f"the maximum length {name} is {value!r}, not a positive number")
        return int(min(value, 2**31))

    def finish(self, *harmless: str) -> None:
        self._refused += [
            f"{self._place}: {name:.100}"
            for name, value in self.rest.items()
            if value and name not in harmless
        ]


def read_sentences(model_config: Any, module_config: Any, tokenizer_config: Any) -> dict[str, Any]:
    """Read a sentence-transformers folder's configs into fields of a `TextProfile`."""
    refused: list[str] = []
    model = _Fields("config_sentence_transformers.json", model_config, refused)
    prompts = model.take("prompts") or {}
    default = model.take("default_prompt_name")
    if not isinstance(prompts, dict) or not all(
        isinstance(prompt, str | None) for prompt in prompts.values()
    ):
        raise ValueError("prompts in config_sentence_transformers.json must map names to text")
    if default is not None and default not in prompts:
        raise ValueError(f"default_prompt_name is {default!r}, which is not among the prompts")
    similarity = model.one_of("similarity_fn_name", _SIMILARITIES)
    model.finish(*_HARMLESS_IN_MODEL)

    module = _Fields("sentence_bert_config.json", module_config, refused)
    modalities = module.within("modality_config")
    has_processor = any(kind in modalities.rest for kind in ("image", "video", "audio"))
    content_format = _content_format(module, modalities)
    processing = module.within("processing_kwargs")
    template, text, common = map(processing.within, ("chat_template", "text", "common"))
    image = processing.within("image")
    image.take("return_tensors")
    processing.finish("audio", "video")
    tokenizer = [module.within(name) for name in ("tokenizer_args", "processor_kwargs")]
    sizing = [template, text, common] if content_format else [common, text]
    lengths = [
        *(each.length("max_length") for each in sizing),
        *(each.length("model_max_length") for each in tokenizer),
        module.length("max_seq_length"),
        _Fields("tokenizer_config.json", tokenizer_config, []).length("model_max_length"),
    ]
    framed = [
        each.one_of("add_special_tokens", (True,) if content_format else (True, False))
        for each in (text, common)
    ]
    for each in sizing:
        each.one_of("truncation", _TRUNCATIONS)
    for each in text, common, *tokenizer:
        each.finish(*_HARMLESS_IN_TOKENIZING, "trust_remote_code")
    for name in "model_args", "model_kwargs", "config_args", "config_kwargs":
        module.within(name).finish(*_HARMLESS_IN_LOADING)
    by_prompt = {}
    for name in ("query", "document"):
        length = module.length(f"{name}_length")
        if length:
            by_prompt[name] = length
    lower_case = bool(module.take("do_lower_case"))
    module.finish("unpad_inputs", "backend")
    restores_suffix = template.one_of("restore_suffix", (True, False))
    sentences = Sentences(
        messages=_chat_options(template, content_format) if content_format else None,
        has_processor=has_processor,
        restores_suffix=restores_suffix,
        add_special_tokens=all(framed),
        lengths=by_prompt,
        similarity=similarity,
        image_keywords=image.rest,
        unsupported=tuple(refused),
    )
    settings: dict[str, Any] = {
        "prompts": {name: prompt or "" for name, prompt in prompts.items()},
        "default_prompt": prompts.get(default) or "",
        "lower_case": lower_case,
        "sentences": sentences,
    }
    max_length = next(filter(None, lengths), None)
    if max_length:
        settings["max_length"] = max_length
    return settings


def _content_format(module: _Fields, modalities: _Fields) -> str | None:
    """The format of messages' content, or None if inputs do not become messages."""
    output, output_name = _OUTPUTS[module.one_of("transformer_task", tuple(_OUTPUTS))]
    module.one_of("module_output_name", (output_name,))
    as_messages = "message" in modalities.rest
    used = modalities.within("message" if as_messages else "text")
    used.one_of("method", ("forward",))
    used.one_of("method_output_name", (output,))
    content_format = _CONTENT_FORMATS[used.one_of("format", ("auto", "flat", "structured"))]
    used.finish()
    return content_format if as_messages else None


def _chat_options(template: _Fields, content_format: str) -> ChatOptions:
    name = template.take("chat_template")
    if not isinstance(name, str | None):
        raise ValueError("processing_kwargs must give chat_template as text")
    for harmless in _HARMLESS_IN_TOKENIZING:
        template.take(harmless)
    return ChatOptions(
        chat_template=name,
        add_generation_prompt=bool(template.take("add_generation_prompt")),
        continue_final_message=bool(template.take("continue_final_message")),
        tools=template.take("tools"),
        documents=template.take("documents"),
        chat_template_kwargs=template.rest,
        content_format=content_format,
    )
