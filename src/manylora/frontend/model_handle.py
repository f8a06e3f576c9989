"""What a request is tokenized for and runs on: the base model, or one version of an adapter."""

from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Self, TypeVar

import numpy as np

from manylora.catalog.version import Version
from manylora.config.args import EngineArgs
from manylora.errors import RequestError
from manylora.frontend.input_processor import Chat, Input, Scored, TextWorkers
from manylora.frontend.params import LoRARequest, PoolingParams, SamplingParams
from manylora.frontend.task import FrontendTask
from manylora.protocol import ModelInfo
from manylora.tenancy.caller import Caller
from manylora.text.chat import ChatOptions
from manylora.text.profile import TextProfile
from manylora.text.prompts import Prompt, TokenizeOptions, need_tokenizer
from manylora.text.tokenizer import Tokenizer

T = TypeVar("T")


class ModelHandle:
    """One caller's model. It holds its version until `release`, or the end of a `with` block.

    A job holds the version by itself, so a handle may be released once its request is submitted.
    """

    def __init__(
        self,
        args: EngineArgs,
        info: ModelInfo,
        task: FrontendTask,
        text: TextProfile,
        workers: TextWorkers,
        caller: Caller,
        *,
        version: Version[TextProfile] | None = None,
        lora_request: LoRARequest | None = None,
        runs: bool = True,
    ) -> None:
        """With `runs` false, texts are only tokenized, and may be longer than the model takes."""
        self.args = args
        self.info = info
        self.task = task
        self.text = text
        self.caller = caller
        self.version = version
        self.lora_request = lora_request
        self.on_release: Callable[[ModelHandle], None] | None = None
        self.on_submit: Callable[[Any], None] | None = None
        """Gets each job that is started with this handle."""
        self.trace_headers: Mapping[str, str] = {}
        """Their `traceparent` is the parent of the request's spans."""
        self._is_held = version is not None

        self.adapter = version.adapter if version else None
        self.name: str | None = None
        self.digest: str | None = None
        self.vocab_size = info.vocab_size
        self.labels = info.labels
        if self.adapter:
            self.name = self.adapter.ref.name
            self.digest = self.adapter.ref.digest
            self.vocab_size = self.adapter.vocab_size
            self.labels = self.adapter.labels or info.labels
        self.max_model_len = task.max_model_len(info, text)
        self._inputs = task.input_processor(
            args, text, workers, self.digest, self.max_model_len, runs, caller
        )

    def with_adapter(
        self, version: Version[TextProfile], request: LoRARequest | None = None
    ) -> "ModelHandle":
        """A handle on this version, which takes over the caller's hold on it."""
        return ModelHandle(
            self.args,
            self.info,
            self.task,
            version.text,
            self._inputs.workers,
            self.caller,
            version=version,
            lora_request=request,
            runs=self._inputs.must_fit,
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def share_with_job(self) -> ExitStack:
        """What a job holds until it ends: the version, and the room of its prompts' images."""
        held = self._inputs.held.pop_all()
        if self.version:
            held.callback(self.version.retain().release)
        return held

    def release(self) -> None:
        self._inputs.held.close()
        if self.on_release:
            self.on_release(self)
        if self.version and self._is_held:
            self._is_held = False
            self.version.release()

    @property
    def generates(self) -> bool:
        return self._inputs.generates

    @property
    def renders_pairs(self) -> bool:
        return self._inputs.renders_pairs

    @property
    def tokenizer(self) -> Tokenizer:
        return need_tokenizer(self.text, "This request")

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        """Keywords of SamplingParams, from generation_config.json and the engine's settings."""
        defaults = dict(self.text.sampling_defaults)
        if isinstance(defaults.get("max_tokens"), int):
            defaults["max_tokens"] = min(defaults["max_tokens"], self.max_model_len)
        return defaults

    def default_params(self) -> SamplingParams | PoolingParams:
        return self.task.default_params(self.sampling_defaults)

    def check_token_ids(self, token_ids: Iterable[int], param: str) -> None:
        self.pack_ids([list(token_ids)], param)

    def pack_ids(self, lists: Iterable[list[int]], param: str) -> list["array[int]"]:
        """Check lists of token ids, and return them as the arrays that the engine keeps."""
        arrays = []
        try:
            for token_ids in lists:
                packed = array("I")  # unsigned: quicker to fill, and it refuses negative numbers
                packed.fromlist(token_ids)
                arrays.append(packed)
        except (TypeError, OverflowError):
            message = f"{param} must hold token ids, from 0 to {self.vocab_size - 1}."
            raise RequestError(message, param) from None
        all_ids = np.frombuffer(b"".join(arrays), np.uint32)
        if all_ids.size and int(all_ids.max()) >= self.vocab_size:
            raise self._outside_vocabulary(int(all_ids.max()), param)
        return arrays

    def check_length(self, num_tokens: int) -> None:
        self._inputs.check_length(num_tokens)

    async def run(self, work: Callable[..., T], *arguments: Any, **options: Any) -> T:
        """Do a request's work on a thread, which callers share fairly."""
        return await self._inputs.run(work, *arguments, **options)

    async def tokenize(
        self, prompts: Sequence[Input], options: TokenizeOptions | None = None
    ) -> list[Prompt]:
        return await self._inputs.tokenize(prompts, options or TokenizeOptions())

    async def tokenize_pairs(
        self,
        queries: Sequence[Scored],
        documents: Sequence[Scored],
        options: TokenizeOptions | None = None,
        template: ChatOptions | None = None,
    ) -> list[Prompt]:
        options = options or TokenizeOptions()
        return await self._inputs.tokenize_pairs(queries, documents, options, template)

    async def tokenize_chats(
        self,
        chats: Sequence[Chat],
        template: ChatOptions | None = None,
        options: TokenizeOptions | None = None,
    ) -> list[Prompt]:
        template = template or ChatOptions()
        return await self._inputs.tokenize_chats(chats, template, options or TokenizeOptions())

    async def shorten(
        self, queries: Sequence[Scored], documents: Sequence[Scored], options: TokenizeOptions
    ) -> tuple[list[Scored], list[Scored]]:
        """Apply the limits on tokens for each query and document."""
        return await self._inputs.shorten(queries, documents, options)

    def _outside_vocabulary(self, token_id: int, param: str) -> RequestError:
        owner = f"adapter {self.name!r}" if self.name else "the model"
        message = (
            f"Token id {token_id} in {param} is outside the vocabulary of {owner} (0 to "
            f"{self.vocab_size - 1})."
        )
        if self.text.tokenizer:
            token = self.text.tokenizer.vocabulary.added_tokens.get(token_id)
            if token:
                message += f" The tokenizer has it as {token!r}, but no embedding was saved for it."
        return RequestError(message, param)
