"""Embeddings, scores, rankings and classes from real models, through the `openai` and `cohere`
clients.
"""

import asyncio
import base64
import contextlib

import cohere
import httpx
import numpy as np
import openai
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from manylora.api.async_llm import AsyncLLM
from manylora.config.args import AsyncEngineArgs
from manylora.engine.thread import ThreadChannel
from manylora.http.identity import ADAPTER_HEADER
from manylora.http.listener import HttpListener
from manylora.http.settings import HttpSettings
from manylora.registry.location import open_registry
from manylora.registry.settings import RegistrySettings
from manylora.server import lifecycle as replica
from manylora.server.metrics.engine import Metrics
from manylora.server.service import Service
from manylora.sources import DiskCache
from tests.support.openapi import check_answer
from tests.support.tiny import perturb

RERANKER, EMBEDDER = "cross-encoder/ms-marco-MiniLM-L6-v2", "sentence-transformers/all-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
DOCUMENTS = [
    "Lima is in Peru.",
    "Berlin has 3.7 million inhabitants.",
    "Berlin is known for its museums.",
]


@contextlib.asynccontextmanager
async def in_process(model, adapters):
    """The whole server, with its engine on a thread, which spares two processes' imports."""
    metrics, listener = Metrics(), HttpListener(HttpSettings(port=0))
    args = AsyncEngineArgs(model, dtype="float32", served_model_name="base")
    engine = AsyncLLM.from_engine_args(args, observer=metrics, channel=ThreadChannel)
    service = Service(engine=engine, metrics=metrics, max_pending_sequences=20)
    modules = {name: (str(folder), False) for name, folder in adapters.items()}
    registry = open_registry(RegistrySettings(), None, str(model), DiskCache())
    serving = asyncio.create_task(replica.serve(service, listener, modules, registry))
    patient = httpx.AsyncHTTPTransport(retries=8)  # until the server listens
    try:
        async with httpx.AsyncClient(
            base_url=listener.url, timeout=300, transport=patient
        ) as client:
            document = (await client.get("/openapi.json")).json()

            async def is_as_described(answer):
                await answer.aread()
                check_answer(document, answer.url.path, answer)

            client.event_hooks["response"].append(is_as_described)
            yield client
    finally:
        listener.stop()
        await serving
        engine.shutdown()


def adapted(model, folder, **config):
    model = get_peft_model(model, LoraConfig(r=4, target_modules=["query", "value"], **config))
    perturb(model, 0.05)
    model.save_pretrained(folder)
    return model.eval()


@torch.no_grad()
def logits(model, *texts, **options):
    batch = AutoTokenizer.from_pretrained(RERANKER)(
        *texts, padding=True, return_tensors="pt", **options
    )
    return model(**batch).logits.numpy()


async def test_scores_rankings_and_classes(tmp_path):
    torch.manual_seed(0)
    load = AutoModelForSequenceClassification.from_pretrained
    models = {
        "base": load(RERANKER),
        "shop": adapted(load(RERANKER), tmp_path / "shop", task_type="SEQ_CLS"),
        "mood": adapted(
            load(RERANKER, id2label={0: "sad", 1: "calm", 2: "glad"}, ignore_mismatched_sizes=True),
            tmp_path / "mood",
            task_type="SEQ_CLS",
        ),
    }
    models["mood"].config.save_pretrained(tmp_path / "mood")
    expected = {name: logits(model, [QUERY] * 3, DOCUMENTS) for name, model in models.items()}
    assert np.abs(expected["shop"] - expected["base"]).mean() > 0.05

    async with in_process(RERANKER, {name: tmp_path / name for name in ("shop", "mood")}) as http:

        async def scores(path="/score", **body):
            answer = await http.post(path, json={"use_activation": False} | body)
            assert answer.headers[ADAPTER_HEADER].partition("@")[0] == body["model"].replace(
                "base", "none"
            )
            return np.array([item["score"] for item in answer.json()["data"]])

        together = await asyncio.gather(
            *(scores(model=name, text_1=QUERY, text_2=DOCUMENTS) for name in models)
        )
        for name, ours in zip(models, together, strict=True):
            assert ours == pytest.approx(expected[name].squeeze(), abs=1e-3)
        paired = await scores("/v1/score", model="shop", queries=[QUERY] * 3, documents=DOCUMENTS)
        assert paired == pytest.approx(expected["shop"][:, 0], abs=1e-3)

        options = {"api_key": "none", "base_url": str(http.base_url), "httpx_client": http}
        long = {"model": "shop", "query": QUERY, "documents": [DOCUMENTS[1] * 200]}
        truncated = {"truncate_prompt_tokens": -1}
        whole, cut, asked = [
            await http.post(path, json=long | more)
            for path, more in (
                ("/v1/rerank", {}),
                ("/v2/rerank", truncated),
                ("/v1/rerank", truncated),
            )
        ]
        assert whole.status_code == 400 and cut.json()["results"] == asked.json()["results"]
        for client in (cohere.AsyncClientV2(**options), cohere.AsyncClient(**options)):
            ranked = await client.rerank(model="shop", query=QUERY, documents=DOCUMENTS, top_n=2)
            best = np.argsort(-expected["shop"][:, 0])[:2]
            assert [result.index for result in ranked.results] == best.tolist()
            assert [result.relevance_score for result in ranked.results] == pytest.approx(
                expected["shop"][best, 0], abs=1e-3
            )
        ranked = (
            await http.post(
                "/rerank", json={"query": QUERY, "documents": [{"text": d} for d in DOCUMENTS]}
            )
        ).json()
        assert (ranked["model"], ranked["results"][0]["document"]) == (
            "base",
            {"text": DOCUMENTS[1]},
        )

        [item] = (
            await http.post(
                "/classify", json={"model": "mood", "input": QUERY, "use_activation": True}
            )
        ).json()["data"]
        probs = torch.tensor(logits(models["mood"], QUERY)[0]).softmax(0)
        assert item["probs"] == pytest.approx(probs.tolist(), abs=1e-3)
        assert (item["label"], item["num_classes"]) == (["sad", "calm", "glad"][probs.argmax()], 3)

        long = "Berlin is large. " * 200
        for keep, length in ((-1, 512), (12, 12)):
            cut = await scores(model="shop", text_1=QUERY, text_2=long, truncate_prompt_tokens=keep)
            assert cut == pytest.approx(
                logits(models["shop"], QUERY, long, truncation=True, max_length=length)[0], abs=1e-3
            )

        for path, body, cure in (
            ("/score", {"text_1": QUERY, "text_2": long}, "truncate_prompt_tokens"),
            ("/score", {"text_1": ["a", "b"], "text_2": DOCUMENTS}, "3"),
            ("/score", {"text_1": "a", "text_2": "b", "instruction": "c"}, "instruction"),
            ("/rerank", {"model": "mood", "query": QUERY, "documents": DOCUMENTS}, "/score"),
            ("/classify", {}, "input"),
            ("/v1/embeddings", {"input": QUERY}, "--convert"),
            ("/v1/completions", {"prompt": QUERY}, "classif"),
        ):
            refused = await http.post(path, json=body)
            assert (refused.status_code, cure in refused.text) == (400, True), refused.text


async def test_embeddings(tmp_path):
    torch.manual_seed(0)
    models = {
        "base": AutoModel.from_pretrained(EMBEDDER),
        "law": adapted(AutoModel.from_pretrained(EMBEDDER), tmp_path),
    }
    tokenizer = AutoTokenizer.from_pretrained(EMBEDDER)
    expected = {}
    for name, model in models.items():
        means = [
            model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)
            for text in DOCUMENTS
        ]
        expected[name] = torch.nn.functional.normalize(torch.stack(means)).detach().numpy()
    assert np.abs(expected["law"] - expected["base"]).max() > 0.005

    async with in_process(EMBEDDER, {"law": tmp_path}) as http:
        client = openai.AsyncOpenAI(base_url=f"{http.base_url}/v1", api_key="none")

        async def vectors(**asked):
            return np.array(
                [item.embedding for item in (await client.embeddings.create(**asked)).data]
            )

        ids = tokenizer(DOCUMENTS)["input_ids"]
        for name in models:
            for asked in (
                {"input": DOCUMENTS},
                {"input": DOCUMENTS, "encoding_format": "float"},
                {"input": ids},
            ):
                assert await vectors(model=name, **asked) == pytest.approx(expected[name], abs=1e-4)
        head = expected["law"][0, :32]
        assert (await vectors(model="law", input=DOCUMENTS[0], dimensions=32))[0] == pytest.approx(
            head / np.linalg.norm(head), abs=1e-4
        )
        await client.close()

        packing = {"encoding_format": "base64", "embed_dtype": "float16", "endianness": "big"}
        packed = (await http.post("/v1/embeddings", json={"input": DOCUMENTS[0]} | packing)).json()
        assert np.frombuffer(
            base64.b64decode(packed["data"][0]["embedding"]), ">f2"
        ) == pytest.approx(expected["base"][0], abs=1e-3)
        assert packed["usage"] == {"prompt_tokens": len(ids[0]), "total_tokens": len(ids[0])}

        async def billed():
            [row] = (await http.get("/v1/usage?adapter=law")).json()["data"]
            return row["prompt_tokens"]

        before = await billed()
        cosines = (
            await http.post(
                "/score", json={"model": "law", "text_1": DOCUMENTS[0], "text_2": DOCUMENTS}
            )
        ).json()
        assert [item["score"] for item in cosines["data"]] == pytest.approx(
            expected["law"] @ expected["law"][0], abs=1e-4
        )
        assert await billed() - before == cosines["usage"]["prompt_tokens"]
        full = await http.post("/v1/embeddings", json={"input": ["x"] * 21})
        assert (full.status_code, full.headers["retry-after"]) == (429, "1")
        for field in ({"normalize": False}, {"dimensions": 385}):
            refused = await http.post("/v1/embeddings", json={"input": "x"} | field)
            assert (refused.status_code, refused.json()["error"]["param"]) == (400, *field)


async def test_an_embedder_states_the_length_and_the_task_that_it_takes():
    async with in_process(EMBEDDER, {}) as client:
        assert (await client.get("/v1/models")).json()["data"][0]["max_model_len"] == 256
        assert (
            await client.post("/v1/embeddings", json={"input": [1037] * 256})
        ).status_code == 200
        chat = await client.post(
            "/v1/chat/completions", json={"messages": [{"role": "user", "content": "Hello"}]}
        )
        assert "cannot generate text" in chat.text


@pytest.mark.parametrize("model", [RERANKER, pytest.param(EMBEDDER, marks=pytest.mark.slow)])
async def test_a_long_document_is_ranked_by_its_best_chunk(model):
    filler, answer = "The committee met on Tuesday. ", DOCUMENTS[1]
    async with in_process(model, {}) as http:

        async def scores(documents, path="/v2/rerank", query=QUERY, **fields):
            reply = await http.post(path, json={"query": query, "documents": documents, **fields})
            results = sorted(reply.json()["results"], key=lambda result: result["index"])
            return [result["relevance_score"] for result in results]

        # In the second, the answer lies across the end of the first chunk.
        late, astride, without, short = await scores(
            [filler * 100 + answer, filler * 82 + answer + filler * 9, filler * 100, answer]
        )
        margin = 2 if model == RERANKER else 0.05
        assert late > without + margin and astride > without + margin
        assert [short] == pytest.approx(await scores([answer], "/v1/rerank"), abs=1e-3)
        unread = await scores([filler * 100 + answer], max_tokens_per_doc=600)
        assert unread == pytest.approx([without], abs=1e-3)
        late, without = await scores([filler * 50 + answer, filler * 50], query=f"{QUERY} " * 90)
        assert late > without + margin / 5


async def test_chunks_that_cannot_be_scored_are_refused(monkeypatch):
    monkeypatch.setattr("manylora.frontend.chunks._MAX_CHUNKS", 3)
    body = {"query": QUERY, "documents": ["The committee met on Tuesday. " * 100]}
    async with in_process(RERANKER, {}) as http:
        assert (await http.post("/v2/rerank", json=body)).status_code == 200
        reply = await http.post("/v2/rerank", json=body | {"documents": body["documents"] * 2})
        assert reply.status_code == 400 and "max_tokens_per_doc" in reply.text
