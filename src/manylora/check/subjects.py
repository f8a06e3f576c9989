"""What is checked: our own engine, or a running OpenAI-compatible server."""

import json
import urllib.error
import urllib.request
from dataclasses import dataclass, field, replace
from http.client import HTTPException
from typing import Any

import numpy as np

from manylora.api.llm import LLM
from manylora.check import ENGINE_SETTINGS
from manylora.check.case import Case
from manylora.check.images import ImageProbe
from manylora.check.probes import NEW_TOKENS, Answers, Probes
from manylora.errors import ConfigError, SourceError
from manylora.frontend.outputs import RequestOutput
from manylora.frontend.params import LoRARequest, PoolingParams, SamplingParams
from manylora.http.identity import ADAPTER_HEADER, parse_identity

_TIMEOUT_SECONDS = 600
_MARKUP_TOKENS = 8
"""Room for the tokens that open and close a picture."""


@dataclass(frozen=True)
class Measured:
    probes: Probes
    """With the generated tokens appended."""
    answers: Answers
    dtype: str
    notes: list[str] = field(default_factory=list)
    other_digest: bool = False
    says_base: bool = False
    """What a server says that it answered with, if not with this adapter."""


def ask_engine(case: Case, probes: Probes) -> Measured:
    settings: dict[str, Any] = {name: getattr(case.args, name) for name in ENGINE_SETTINGS}
    if probes.token_ids:
        settings["max_model_len"] = max(map(len, probes.token_ids)) + NEW_TOKENS
    if probes.token_ids and probes.image:
        expansion = probes.image.plan.expansion
        length = len(case.tokenizer(expansion.text + probes.image.text)["input_ids"])
        length = min(length + _MARKUP_TOKENS + NEW_TOKENS, case.model_spec.max_model_len)
        settings["max_model_len"] = max(settings["max_model_len"], length)
    shared: dict[str, Any] = {
        "lora_request": LoRARequest(case.ref.name, 1, case.ref.path),
        "use_tqdm": False,
    }
    with LLM(case.args.model, max_num_seqs=8, **settings) as llm:
        dtype = llm.llm_engine.info.dtype
        if case.base.task != "generate":
            raw = PoolingParams(use_activation=False if case.base.task == "classify" else None)
            shared |= {"pooling_params": raw, "tokenization_kwargs": {"truncate_prompt_tokens": -1}}
            inputs: list[Any] = list(probes.texts)
            if probes.image and probes.query is None:
                media = {"image": probes.image.file}
                inputs.append({"prompt": probes.image.text, "multi_modal_data": media})
            elif probes.image:
                inputs.append({"content": probes.image.parts})
            if probes.query is None:
                pooled = llm.encode(inputs, **shared)
            else:
                pooled = llm.score(probes.query, inputs, **shared)
            return Measured(probes, [result.outputs.data for result in pooled], dtype)
        greedy = SamplingParams(
            temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0, prompt_logprobs=0
        )
        prompts: list[Any] = list(probes.token_ids)
        if probes.image:
            text = probes.image.plan.processor.marker + probes.image.text
            prompts.append({"prompt": text, "multi_modal_data": {"image": probes.image.file}})
        results = llm.generate(prompts, greedy, **shared)
    sequences = []
    answers = []
    for result in results[: len(probes.token_ids)]:
        sequences.append([*result.prompt_token_ids, *result.outputs[0].token_ids])
        answers.append(np.array(_logprobs(result)))
    image = probes.image
    if image:
        result = results[-1]
        reply = list(result.outputs[0].token_ids)
        image, answer = image.answered(result.prompt_token_ids, reply, _logprobs(result))
        answers.append(answer)
    return Measured(replace(probes, token_ids=sequences, image=image), answers, dtype)


def _logprobs(result: RequestOutput) -> list[float]:
    [output] = result.outputs
    tokens = [*result.prompt_token_ids, *output.token_ids]
    positions = [*(result.prompt_logprobs or ()), *(output.logprobs or ())]
    return [at[token].logprob for token, at in zip(tokens, positions, strict=True) if at]


class Server:
    def __init__(self, url: str, model: str, api_key: str | None) -> None:
        if not url.startswith(("http://", "https://")):
            raise ConfigError(f"--url is {url!r}; give one such as http://localhost:8000.")
        self.url = url.rstrip("/").removesuffix("/v1")
        self._model = model
        self._api_key = api_key
        self._identity: str | None = None

    def ask(self, case: Case, probes: Probes) -> Measured:
        try:
            if case.base.task == "generate":
                sequences, answers = zip(*map(self._complete, probes.token_ids), strict=True)
                probes = replace(probes, token_ids=sequences)
                if probes.image:
                    image, answer = self._show(probes.image)
                    probes = replace(probes, image=image)
                    answers = (*answers, answer)
            else:
                inputs: list[Any] = list(probes.texts)
                if probes.image:
                    inputs.append({"content": probes.image.parts})
                answers = tuple(self._pool(case, probes.query, each) for each in inputs)
        except (LookupError, TypeError, ValueError) as error:
            raise SourceError(
                f"{self.url} did not return the numbers to compare ({error!r}). It must support "
                "echo with logprobs on /v1/completions, return_token_ids in a chat with a "
                "picture, or vLLM's /v1/embeddings, /classify or /score."
            ) from None
        notes = self._notes(case)
        says_base = self._identity is not None and parse_identity(self._identity) is None
        return Measured(
            probes, list(answers), case.args.dtype, notes, bool(notes) and not says_base, says_base
        )

    def _complete(self, prompt: list[int]) -> tuple[list[int], np.ndarray]:
        options = {
            "max_tokens": NEW_TOKENS,
            "temperature": 0,
            "echo": True,
            "logprobs": 1,
            "return_token_ids": True,
        }
        choice = self._post("/v1/completions", prompt=prompt, **options)["choices"][0]
        logprobs = choice["logprobs"]["token_logprobs"]
        tokens = [*prompt, *(choice.get("token_ids") or ())]
        # Without the ids of what was generated, only the prompt can be scored.
        if len(logprobs) != len(tokens):
            tokens = prompt
        if len(logprobs) < len(tokens):
            raise ValueError(f"{len(logprobs)} logprobs for a prompt of {len(prompt)} tokens")
        return tokens, np.array([float(logprob) for logprob in logprobs[1 : len(tokens)]])

    def _show(self, probe: ImageProbe) -> tuple[ImageProbe, np.ndarray]:
        answer = self._post(
            "/v1/chat/completions",
            messages=[{"role": "user", "content": probe.parts}],
            max_tokens=NEW_TOKENS,
            temperature=0,
            ignore_eos=True,
            logprobs=True,
            prompt_logprobs=0,
            return_token_ids=True,
        )
        prompt = answer["prompt_token_ids"]
        choice = answer["choices"][0]
        # Without the prompt's logprobs, only the reply is scored.
        positions = zip(prompt, answer.get("prompt_logprobs") or (), strict=False)
        entries = [at[str(token)] for token, at in positions if at]
        entries += choice["logprobs"]["content"]
        logprobs = [float(entry["logprob"]) for entry in entries]
        return probe.answered(prompt, choice["token_ids"], logprobs)

    def _pool(self, case: Case, query: str | None, given: Any) -> np.ndarray:
        """`given` is a text, or an object with parts in its `content`."""
        body: dict[str, Any] = {"input": given}
        if isinstance(given, dict):
            body = {"messages": [{"role": "user", **given}]}
        if case.base.task == "embed":
            path = "/v1/embeddings"
            result = "embedding"
        elif query is None:
            path = "/classify"
            result = "probs"
        else:
            path = "/score"
            result = "score"
            body = {"text_1": query, "text_2": given}
        raw = {"use_activation": False} if case.base.task == "classify" else {}
        answer = self._post(path, truncate_prompt_tokens=-1, **body, **raw)
        return np.array(answer["data"][0][result], dtype=float).reshape(-1)

    def _post(self, path: str, **body: Any) -> Any:
        data = json.dumps({"model": self._model, **body}).encode()
        request = urllib.request.Request(
            self.url + path, data, {"Content-Type": "application/json"}
        )
        if self._api_key:
            request.add_unredirected_header("Authorization", f"Bearer {self._api_key}")
        try:
            with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
                self._identity = response.headers.get(ADAPTER_HEADER)
                return json.load(response)
        except urllib.error.HTTPError as error:
            cures = {
                401: " Give --api-key.",
                404: f" If it does not call the adapter {self._model!r}, give --model.",
            }
            detail = error.read(500).decode(errors="replace")
            raise SourceError(
                f"{self.url}{path} answered {error.code}: {detail}{cures.get(error.code, '')}"
            ) from None
        except (OSError, HTTPException) as error:
            raise SourceError(
                f"{self.url} cannot be reached ({error}). Check --url, and that it is running."
            ) from None

    def _notes(self, case: Case) -> list[str]:
        """Empty unless the server names something other than this adapter."""
        if self._identity is None:
            return []
        identity = parse_identity(self._identity)
        if identity is None:
            return [f"The server says that {self._model!r} is its base model."]
        return (
            []
            if identity[1] == case.ref.digest
            else [f"The server's adapter has other files: digest {identity[1]}."]
        )
