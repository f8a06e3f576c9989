"""Today's surface as lines of text, to compare with the records in `surface/`, which xz packs.

The records hold only what the user docs and examples of a release show. At a release, add the
lines of what its docs show for the first time.
"""

import dataclasses
import enum
import importlib
import inspect
import json
import lzma
from pathlib import Path

import torch
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoModelForSequenceClassification

from tests.docs.flags import parser_of
from tests.support.server import healthy_router, lora_modules, serve
from tests.support.tiny import byte_tokenizer

RECORDS = Path(__file__).with_name("surface")
COMMANDS = ("serve", "check", "pull", "route", "bench", "eval", "run-batch")
PATHS = {
    # vLLM's import paths
    "engine.arg_utils": "AsyncEngineArgs EngineArgs",
    "engine.async_llm_engine": "AsyncLLMEngine",
    "engine.llm_engine": "LLMEngine",
    "entrypoints.llm": "LLM",
    "entrypoints.openai.api_server": "main",
    "inputs": "PromptType TextPrompt TokensPrompt",
    "logprobs": "Logprob",
    "lora.request": "LoRARequest",
    "model_executor.models": "ModelRegistry",
    "outputs": (
        "CompletionOutput RequestOutput PoolingOutput PoolingRequestOutput EmbeddingOutput "
        "ScoringOutput ClassificationOutput EmbeddingRequestOutput ScoringRequestOutput "
        "ClassificationRequestOutput"
    ),
    "pooling_params": "PoolingParams",
    "sampling_params": (
        "GuidedDecodingParams RequestOutputKind SamplingParams StructuredOutputsParams"
    ),
    "utils": "FlexibleArgumentParser random_uuid",
    "v1.engine.async_llm": "AsyncLLM",
    "v1.engine.exceptions": "EngineDeadError",
    "v1.engine.llm_engine": "LLMEngine",
    "errors": "ManyloraError",
}
DESCRIBED_PATHS = {
    "integrations.lm_eval": "ManyloraLM",
    # What examples/ray/serve_app.py imports
    "server.app": "create_app",
    "server.guard": "Guard",
    "server.metrics": "Metrics",
    "server.service": "Service",
    "server.settings": "HttpSettings",
}


def python_names():
    for path in ("manylora", "manylora.models", "manylora.layers"):
        module = importlib.import_module(path)
        for name in module.__all__:
            yield from _describe(f"{path}.{name}", getattr(module, name))
    for path, names in (PATHS | DESCRIBED_PATHS).items():
        module = importlib.import_module(f"manylora.{path}")
        for name in names.split():
            value = getattr(module, name)
            yield f"manylora.{path}.{name}"
            if path in DESCRIBED_PATHS:
                yield from _describe(f"manylora.{path}.{name}", value)


def _members(cls):
    names = set(dir(cls)) - set(dir(tuple))
    if dataclasses.is_dataclass(cls):
        names.update(field.name for field in dataclasses.fields(cls))
    return [name for name in names if not name.startswith("_")]


def _describe(label, value):
    yield label
    if not inspect.isclass(value):
        yield from _parameters(label, value)
    elif issubclass(value, Exception):
        yield from (f"{label} is a {base.__name__}" for base in value.__mro__[1:-2])
    elif not issubclass(value, dict):
        if not issubclass(value, enum.Enum):
            yield from _parameters(label, value)
        for member in _members(value):
            yield from _describe_member(label, value, member)


def _describe_member(label, cls, name):
    yield f"{label}.{name}"
    if inspect.isfunction(member := getattr(cls, name, None)) or inspect.ismethod(member):
        yield from _parameters(f"{label}.{name}", member)
        if inspect.iscoroutinefunction(member):
            yield f"{label}.{name} is awaited"


def _parameters(label, function):
    """A line for each parameter, with its position if it has one, and another for its default."""
    for index, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if parameter.kind in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL) or name == "self":
            continue
        place = "" if parameter.kind is parameter.KEYWORD_ONLY else f"{index}: "
        yield f"{label}({name})"
        yield f"{label}({place}{name})"
        if parameter.default is not parameter.empty:
            simple = type(parameter.default) in (bool, int, float, str)
            yield f"{label}({name}={parameter.default!r})" if simple else f"{label}({name}=...)"


def flags():
    for command in COMMANDS:
        yield from _flags(command, parser_of(command))


def _flags(command, parser):
    for action in parser._actions:
        yield from (f"{command} {option}" for option in action.option_strings)
        if isinstance(action.choices, dict) and not action.option_strings:
            for mode, subparser in action.choices.items():
                yield from _flags(f"{command} {mode}", subparser)
        elif action.choices and action.option_strings:
            yield from (
                f"{command} {action.option_strings[0]} {choice}" for choice in action.choices
            )


def _fields(label, value):
    yield label
    if isinstance(value, dict):
        for key, item in value.items():
            if not label.endswith(("top_logprobs[]", "prompt_logprobs[]")) or key in (
                "token",
                "logprob",
                "bytes",
            ):
                yield from _fields(f"{label}.{key}", item)
    elif isinstance(value, list):
        for item in value:
            yield from _fields(f"{label}[]", item)


def _answer(server, path, status=200, **body):
    """A GET without a body, or else a POST."""
    response = server.post(path, **body) if body else server.http.get(path)
    assert response.status_code == status, response.text
    label = f"{path} {'stream' if body.get('stream') else status}"
    yield label
    yield from (f"{label} header {name}" for name in response.headers if name.startswith("x-"))
    if body.get("stream"):
        for line in response.text.splitlines():
            if line.startswith("data: {"):
                yield from _fields(f"{label} ", json.loads(line.removeprefix("data: ")))
    elif "json" in response.headers.get("content-type", ""):
        yield from _fields(f"{label} ", response.json())


def _metrics(server):
    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        yield f"metric {family.name} {family.type}"
        for sample in family.samples:
            yield from (f"metric {sample.name} by {label}" for label in sample.labels)


def _routes(server):
    document = server.http.get("/openapi.json").json()
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            yield f"{method.upper()} {path}"
            body = operation.get("requestBody", {}).get("content", {}).get("application/json")
            if body:
                name = body["schema"]["$ref"].rpartition("/")[2]
                yield from (
                    f"{path} takes {field}"
                    for field in document["components"]["schemas"][name]["properties"]
                )


def generation(base, adapter):
    chat = {
        "model": "a",
        "messages": [{"role": "user", "content": "Hi"}],
        "max_tokens": 80,
        "temperature": 0,
    }
    detail = {"max_tokens": 2, "return_token_ids": True}
    scored = chat | detail | {"logprobs": True, "top_logprobs": 1}
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"const": {}}}}]
    calling = chat | {"tools": tools, "tool_choice": tools[0]}
    text = {"model": "a", "prompt": "Hi", "logprobs": 1} | detail
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    with serve(base, "--allow-runtime-lora", *lora_modules({"a": adapter})) as server:
        yield from _routes(server)
        for path, body in (
            ("/v1/chat/completions", scored),
            ("/v1/chat/completions", calling),
            ("/v1/completions", text),
        ):
            yield from _answer(server, path, **body)
            yield from _answer(server, path, **body, **streamed)
        yield from _answer(server, "/v1/completions", **text, prompt_logprobs=0)
        yield from _answer(server, "/v1/completions", 404, model="unknown", prompt="Hi")
        yield from _answer(server, "/tokenize", model="a", prompt="Hi")
        yield from _answer(server, "/detokenize", model="a", tokens=[5])
        yield from _answer(server, "/v1/load_lora_adapter", lora_name="b", lora_path=str(adapter))
        yield from _answer(server, "/v1/unload_lora_adapter", lora_name="b")
        for path in (
            "/v1/models",
            "/v1/models/a",
            "/v1/adapters",
            "/tokenizer_info",
            "/version",
            "/health",
            "/",
        ):
            yield from _answer(server, path)
        yield from _metrics(server)
        with healthy_router("--replica", server.url) as router:
            lines = [*_answer(router, "/v1/completions", **text), *_metrics(router)]
            for path in ("/v1/models", "/v1/placement", "/"):
                lines += _answer(router, path)
            yield from (f"router {line}" for line in lines if "127.0.0.1" not in line)


def pooling(base, folder):
    AutoModelForSequenceClassification.from_pretrained(
        base, num_labels=1, dtype=torch.float32
    ).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    with serve(folder, wait=False) as classifier, serve(base, "--convert", "embed") as embedder:
        yield from _answer(embedder, "/v1/embeddings", input="Hi")
        yield from _answer(classifier, "/classify", input="Hi")
        for path in ("/score", "/v1/score"):
            yield from _answer(classifier, path, text_1="a", text_2="b")
        for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
            yield from _answer(classifier, path, query="a", documents=["b"], return_documents=True)


def recorded(name):
    """In a record, a line that ends in `*` is the start of each indented line below it."""
    lines = set()
    for line in lzma.decompress((RECORDS / f"{name}.txt.xz").read_bytes()).decode().splitlines():
        if line.endswith("*"):
            start = line.removesuffix("*")
        elif line.startswith("\t"):
            lines.add(start + line.removeprefix("\t"))
        else:
            lines.add(line)
    return lines
