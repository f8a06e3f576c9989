"""The lm-eval backend `manylora`. Importing this module registers it."""

import copy
import hashlib
import json
import logging
import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import fields
from typing import Any, Literal, Self, TypeVar

import lm_eval.models  # noqa: F401  (a backend that is registered before lm-eval's own hides them all)
from lm_eval.api.instance import Instance
from lm_eval.api.model import CacheHook, TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import maybe_truncate, normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window, simple_parse_args_string
from tqdm.auto import tqdm

from manylora.api.batch import gather_or_cancel
from manylora.api.llm import LLM
from manylora.errors import AdapterError, ConfigError, RequestError
from manylora.frontend.identity import describe_engine, differences
from manylora.frontend.model_handle import ModelHandle
from manylora.frontend.outputs import RequestOutput
from manylora.frontend.params import RequestOutputKind, SamplingParams
from manylora.tenancy.caller import OPERATOR
from manylora.text.chat import ChatOptions
from manylora.text.prompts import Prompt, TokenizeOptions

logger = logging.getLogger(__name__)

T = TypeVar("T")
R = TypeVar("R")

_IN_FLIGHT = 1024
"""Requests for each replica at a time: enough to fill its batches, without holding every logprob of
a task.
"""
_CACHE_MARK = "manylora"
_CACHE_FORMAT = 2
_FORMAT_1_MARK = "manylora-owner-v1"
"""It holds only the base's name and the adapter's digest."""


@register_model("manylora")
class ManyloraLM(TemplateLM):
    """Takes the arguments of lm-eval's `vllm` backend, and any of EngineArgs.

    It holds one version of its adapter.
    """

    def __init__(
        self,
        pretrained: str | None = None,
        *,
        lora_local_path: str | None = None,
        enable_lora: bool | None = None,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        truncation_side: Literal["left", "middle", "right"] = "left",
        enable_thinking: bool | None = None,
        think_end_token: str | None = None,
        chat_template_args: dict[str, Any] | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        seed: int = 1234,
        **settings: Any,
    ) -> None:
        super().__init__()
        if not pretrained:
            raise ConfigError(
                "No base model was given; add pretrained=MODEL to the model's arguments."
            )
        _check_path(lora_local_path)
        if "peft" in settings:
            raise ConfigError("peft is the hf backend's name for an adapter; use lora_local_path.")
        if enable_lora is not None and bool(enable_lora) != bool(lora_local_path):
            raise ConfigError(
                f"enable_lora is {enable_lora} but lora_local_path is {lora_local_path!r}, so it "
                "is unclear whether the base or an adapter is to be scored. Leave enable_lora "
                "out: lora_local_path alone decides."
            )
        if enable_thinking and not think_end_token:
            raise ConfigError(
                "enable_thinking needs think_end_token, which marks where the answer starts."
            )
        if settings.get("device") == "cuda:0":  # lm-eval's default, whatever the machine has
            del settings["device"]
        self._max_length = max_length
        self._max_gen_toks = max_gen_toks
        self._truncation_side = truncation_side
        self._add_bos_token = add_bos_token
        self._prefix_token_id = prefix_token_id
        self._think_end = think_end_token
        thinking = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        self._template_args = (chat_template_args or {}) | thinking
        self._seed = seed
        settings.setdefault("max_num_seqs", max_batch_size)
        self._llm = LLM(str(pretrained), **settings)
        # Below LLM, a ModelHandle holds one version of an adapter, where a LoRARequest would follow
        # rewritten files.
        self._engine, self._wait = self._llm._engine, self._llm._loop.call
        try:
            if self._engine.info.task != "generate":
                raise ConfigError(
                    f"lm-eval needs a model that generates, but {pretrained} is a pooling model."
                )
            self._engine_description = describe_engine(self._engine)
            self._use(lora_local_path)
        except BaseException:
            self.shutdown()
            raise

    @classmethod
    def create_from_arg_obj(
        cls, arg_dict: dict[str, Any], additional_config: dict[str, Any] | None = None
    ) -> Self:
        """The model's arguments win over lm-eval's flags, which always bring a device."""
        return cls(
            **{
                name: value
                for name, value in (additional_config or {}).items()
                if value is not None
            }
            | arg_dict
        )

    @classmethod
    def create_from_arg_string(
        cls, arg_string: str, additional_config: dict[str, Any] | None = None
    ) -> Self:
        return cls.create_from_arg_obj(simple_parse_args_string(arg_string), additional_config)

    def with_adapter(self, lora_local_path: str | None) -> Self:
        """A backend for another adapter, or for the base, on the same engine.

        The adapter is checked now.
        """
        _check_path(lora_local_path)
        other = copy.copy(self)
        other.cache_hook = CacheHook(None)
        other._use(lora_local_path)
        return other

    def shutdown(self) -> None:
        """Stop the engine, which backends from `with_adapter` share.

        Dropping them all does the same.
        """
        self._llm.shutdown()

    def get_model_info(self) -> dict[str, Any]:
        """lm-eval records this under "config" in its results."""
        return {
            "adapter_path": self._path,
            "adapter_digest": self._model.digest,
            "model_dtype": self._engine.info.dtype,
        }

    def set_cache_hook(self, cache_hook: CacheHook) -> None:
        """lm-eval's cache knows nothing of models, so it would answer for an adapter with the
        base's results.
        """
        if cache_hook.dbdict is not None:
            self._claim(cache_hook.dbdict)
        super().set_cache_hook(cache_hook)

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        choices = self._prefix_token_id, self.tokenizer.bos_token_id, self.eot_token_id
        return next(token for token in choices if token is not None)

    @property
    def max_length(self) -> int:
        return min(self._max_length or self._model.max_model_len, self._model.max_model_len)

    @property
    def tokenizer_name(self) -> str:
        """Keys lm-eval's cache of rendered prompts. An adapter may have its own template."""
        settings = hashlib.sha256(json.dumps(self._describe(), sort_keys=True).encode()).hexdigest()
        return f"{self._engine.args.model}-{settings}".replace("/", "__")

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        if isinstance(chat_template, str):
            raise ConfigError(
                "Give --apply_chat_template no name; choose a template with chat_template=FILE."
            )
        return self._model.tokenizer.chat_template if chat_template else None

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        options = ChatOptions(
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            chat_template_kwargs=self._template_args,
        )
        # The text stays whole, and is not refused for its length.
        cut = TokenizeOptions(truncate_prompt_tokens=-1)
        return self._wait(self._model.tokenize_chats([chat_history], options, cut))[0].text or ""

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        if add_special_tokens is None:
            add_special_tokens = self._add_bos_token is not False and not string.startswith(
                self._prefix_text
            )
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        windows = [
            list(
                get_rolling_token_windows(
                    self.tok_encode(each.args[0]), self.prefix_token_id, self._window - 1, 1
                )
            )
            for each in requests
        ]
        flat = [(None, *make_disjoint_window(window)) for own in windows for window in own]
        scores = iter(self._loglikelihood_tokens(flat, disable_tqdm))
        return [sum(next(scores)[0] for _ in own) for own in windows]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        work: list[Any] = [(*request.args, self._seeds.getrandbits(62)) for request in requests]
        return self._map(self._generate, work, "Generating", disable_tqdm)

    def _loglikelihood_tokens(
        self, requests: list[Any], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        return self._map(self._score, requests, "Scoring", disable_tqdm)

    def _describe(self) -> dict[str, Any]:
        """All that decides the answers."""
        own = {
            "adapter": self._model.digest,
            "max_length": self.max_length,
            "max_model_len": self._model.max_model_len,
            "max_gen_toks": self._max_gen_toks,
            "add_bos_token": self._add_bos_token,
            "prefix_token_id": self._prefix_token_id,
            "truncation_side": self._truncation_side,
            "think_end_token": self._think_end,
            "chat_template_args": self._template_args,
            "seed": self._seed,
        }
        return self._engine_description | json.loads(json.dumps(own, default=str))

    def _claim(self, cache: Any) -> None:
        """Mark lm-eval's cache as this model's, unless it holds another's answers."""
        description = self._describe()
        name = f"{self._engine.args.model} with adapter {self._model.digest or 'none'}"
        cure = "Give each model, adapter and choice of settings a cache of its own."
        mark = cache.get(_CACHE_MARK)
        if mark is not None:
            if mark["format"] > _CACHE_FORMAT:
                raise ConfigError(
                    "The --use_cache file is from a later release of manylora. Use that one."
                )
            changed = differences(mark["settings"], description)
            if changed:
                raise ConfigError(
                    f"The --use_cache file holds other answers than this run's: {changed}. {cure}"
                )
            return
        if cache:
            owner = cache.get(_FORMAT_1_MARK, "another backend")
            if owner != name:
                raise ConfigError(
                    f"The --use_cache file holds the answers of {owner}, not of {name}. {cure}"
                )
            logger.warning(
                "The --use_cache file is from a release that did not note the settings, such as "
                "quantization. They are taken to be this run's: delete the file if they were not."
            )
        cache[_CACHE_MARK] = {"format": _CACHE_FORMAT, "settings": description}

    def _use(self, path: str | None) -> None:
        async def open_model() -> ModelHandle:
            if not path:
                return await self._engine.resolve(None, OPERATOR)
            names = self._engine.catalog.view(OPERATOR)
            name = f"adapter-{len(names)}"
            await names.load(name, str(path))
            return await self._engine.resolve(name, OPERATOR)

        self._path, self._model = path and str(path), self._wait(open_model())
        self.tokenizer: Any = self._model.tokenizer.hf
        self._prefix_text = self.tokenizer.decode(self.prefix_token_id)
        self._seeds = random.Random(self._seed)

    @property
    def _window(self) -> int:
        """The most tokens that are scored at once. The engine needs room to generate one more."""
        return min(self.max_length + 1, self._model.max_model_len - 1)

    async def _score(self, request: tuple[Any, list[int], list[int]]) -> tuple[float, bool]:
        key, context, continuation = request
        token_ids = (context + continuation)[-self._window :]
        if not continuation:
            return 0.0, True
        if len(continuation) >= len(token_ids):
            raise RequestError(
                f"A continuation of {len(continuation)} tokens leaves no room for context in "
                f"{len(token_ids)}. Raise max_length or max_model_len."
            )
        output = await self._answer(
            token_ids, temperature=0, max_tokens=1, prompt_logprobs=0, detokenize=False
        )
        positions: Any = (output.prompt_logprobs or [])[-len(continuation) :]
        entries = [position[token] for position, token in zip(positions, continuation, strict=True)]
        result = sum(entry.logprob for entry in entries), all(entry.rank == 1 for entry in entries)
        if key:
            self.cache_hook.add_partial("loglikelihood", key, result)
        return result

    async def _generate(self, request: tuple[str, dict[str, Any], int]) -> str:
        context, given, seed = request
        settings = dict(normalize_gen_kwargs(given, self._max_gen_toks))
        until = [stop for stop in settings.pop("until") if stop]
        wanted = settings.pop("max_gen_toks")
        settings.setdefault("temperature", float(settings.pop("do_sample")))
        if settings.get("num_beams") == 1:
            del settings["num_beams"]
        unknown = sorted(settings.keys() - {setting.name for setting in fields(SamplingParams)})
        if unknown:
            raise RequestError(
                f"The task's generation settings have {', '.join(unknown)}, which SamplingParams "
                "lacks."
            )
        if wanted >= self.max_length:
            raise RequestError(
                f"max_gen_toks is {wanted}, which leaves no room for a prompt in {self.max_length}."
            )
        token_ids = self.tok_encode(context) or [self.prefix_token_id]
        token_ids, _ = maybe_truncate(
            token_ids, wanted, self.max_length, side=self._truncation_side
        )
        defaults = {
            "seed": seed,
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
        }
        stop = None if self._think_end else until  # a stop string may also occur in the reasoning
        output = await self._answer(
            token_ids, **defaults | {"stop": stop} | settings | {"max_tokens": wanted}
        )
        text = postprocess_generated_text(output.outputs[0].text, until, self._think_end)
        self.cache_hook.add_partial("generate_until", (context, given), text)
        return text

    async def _answer(self, token_ids: list[int], **settings: Any) -> RequestOutput:
        params = SamplingParams(**settings, output_kind=RequestOutputKind.FINAL_ONLY)
        [output] = await (
            await self._engine.submit(self._model, [Prompt(token_ids, None)], params)
        ).results()
        if output.adapter_digest != self._model.digest:
            raise AdapterError(
                f"An answer came from adapter {output.adapter_digest}, not {self._model.digest}."
            )
        return output

    def _map(
        self, work: Callable[[T], Awaitable[R]], items: Sequence[T], label: str, quiet: bool
    ) -> list[R]:
        results: list[Any] = [None] * len(items)
        waiting = enumerate(items)

        async def take_turns() -> None:
            for index, item in waiting:
                results[index] = await work(item)
                bar.update()

        with tqdm(total=len(items), desc=label, disable=quiet) as bar:
            lanes = min(len(items), _IN_FLIGHT * self._engine.args.data_parallel_size)
            self._wait(gather_or_cancel([take_turns() for _ in range(lanes)]))
        return results


def _check_path(path: str | None) -> None:
    if path is not None and not path:  # such as an unset shell variable
        raise ConfigError(
            f"lora_local_path is {path!r}. Give an adapter, or leave it out to score the base."
        )
