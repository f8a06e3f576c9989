"""Seeded rounds of every feature at once on a cramped engine, against each request alone.

A feature joins by adding to `Round`: to `_make_adapters`, to `_draw`, or to `_disturb`.
"""

import asyncio
import itertools
import random
import re
from collections import Counter
from dataclasses import dataclass, field, replace

import pytest
from PIL import Image

from manylora import (
    AsyncEngineArgs,
    AsyncLLM,
    ConfigError,
    LoRARequest,
    SamplingParams,
    StructuredOutputsParams,
)
from manylora.api.inputs import read_input, tokenize_inputs, tokenize_options
from manylora.engine.thread import ThreadChannel
from manylora.tenancy.caller import OPERATOR
from tests.support import adapter_kinds
from tests.support.drafts import add_mtp, save_assistant
from tests.support.families import FAMILIES, add_adapters, save_base
from tests.support.formats import FORMATS, write_quantized
from tests.support.tiny import byte_tokenizer, save_adapter
from tests.support.vision import (
    IMAGE_TOKEN,
    VISION_FAMILIES,
    save_vision_adapter,
    save_vision_model,
)

MAX_LENGTH = 128
PATTERN = "[a-f]{2,9}(-[0-9]{3})?"
INVOCATION = [11, 12, 11]
_WIDTHS = {
    "intermediate_size": 256,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 32,
    "hidden_size_per_layer_input": 32,
}
"""Every format's groups divide these."""
_PATIENCE_SECONDS = 300


@dataclass
class Ask:
    prompt: dict
    params: SamplingParams
    adapter: int
    """An index into `Round.adapters`."""
    tenant: str
    priority: int = 0
    output: object = None
    may_be_aborted: bool = False


@dataclass
class Round:
    seed: int
    family: str
    form: str | None
    folder: object
    device: str = "cpu"
    dtype: str = "float32"
    tolerance: float = 2e-4
    """The most that a logprob may differ."""
    seen: Counter = field(default_factory=Counter)
    """How often the engine preempted, reused a prefix and so on."""

    def __post_init__(self):
        self.rng = random.Random(self.seed)
        self.base = self._make_base()
        self.adapters = [None, *self._make_adapters()]
        self._head_config = self._add_draft_head()
        self.weights = {"a": 1, "b": self.rng.choice([1, 0.5]), "c": self.rng.choice([2, 3])}
        self._stems = [self._tokens(50), self._tokens(6) * 9]  # the second invites drafts

    async def play(self):
        with self._start(device="cpu", dtype="float32", enable_prefix_caching=False) as alone:
            with await self._start_cramped(alone) as engine:
                async with asyncio.timeout(_PATIENCE_SECONDS):
                    asks = await self._storm(engine)
                    while not engine.stats.preemptions:  # a fast engine may outrun the arrivals
                        asks += await self._storm(engine)
                    asks += await self._check_shares(engine)
                    asks.append(await self._repeat_alone(engine))
                    await self._check_nothing_is_held(engine)
                stats = engine.stats
            self.seen.update(preempted=stats.preemptions, reused=stats.prefix_hits)
            self.seen.update(drafted=stats.drafted)
            for ask in asks:
                self._compare(ask, await self._send(alone, replace(ask)))
        if self.dtype == "float32":
            assert self.seen["ties"] <= 1, "answers differ although their logprobs agree"

    # What is served.

    def _make_base(self):
        folder = self.folder / "base"
        if self.family == "llama" and not self.form:
            return adapter_kinds.save_base(folder, tied=self.rng.random() < 0.5)
        save_base(self.family, "generate", folder, **_widened(FAMILIES[self.family].settings))
        byte_tokenizer().save_pretrained(folder)
        if self.form:
            return write_quantized(folder, self.folder / "quantized", *FORMATS[self.form])
        return folder

    def _make_adapters(self):
        plain = self.folder / "base"
        if self.family == "llama" and not self.form:
            kinds = ["plain", *self.rng.sample(sorted(adapter_kinds.FEATURES), 4)]
            folders = [
                adapter_kinds.build(kind, plain, self.folder / f"{index}-{kind}").folder
                for index, kind in enumerate(kinds)
            ]
        else:
            case = add_adapters(self.family, "generate", plain, self.folder)
            folders = list(filter(None, case.references))
            for folder in folders:
                adapter_kinds.edit_config(folder, base_model_name_or_path=str(self.base))
        if "text_config" not in FAMILIES[self.family].settings and not self.form:
            activated = {"alora_invocation_tokens": INVOCATION, "task_type": "CAUSAL_LM"}
            targets = FAMILIES[self.family].targets
            folder = self.folder / "activated"
            folders.append(save_adapter(plain, folder, target_modules=targets, **activated))
        return folders

    def _add_draft_head(self):
        if self.form:
            return None
        if self.family.startswith("qwen3.5"):
            add_mtp(self.base)
            return {"method": "mtp"}
        if self.family in ("gemma4-small", "gemma4-large"):
            save_assistant(self.base, self.folder / "assistant")
            return {"method": "mtp", "model": str(self.folder / "assistant")}
        return None

    def _start(self, overlap=False, **settings):
        roomy = {"kv_cache_memory_bytes": 2**23, "adapter_memory": 2**24, "max_num_seqs": 8}
        roomy["speculative_config"] = {"method": "none"}
        args = AsyncEngineArgs(str(self.base), max_model_len=MAX_LENGTH, **roomy | settings)

        def channel(config, deliver):
            return ThreadChannel(replace(config, overlap=overlap), deliver)

        return AsyncLLM.from_engine_args(args, channel=channel)

    async def _start_cramped(self, alone):
        """Start an engine with room for two adapters, and for a few sequences."""
        sizes = []
        for index in range(1, len(self.adapters)):
            with await alone.open(self._lora(index)) as model:
                sizes.append(model.adapter.nbytes)
        rng = self.rng
        settings = {
            "dtype": self.dtype,
            "adapter_memory": max(sizes) + min(sizes),
            "host_adapter_memory": rng.choice([0, 2**24]),
            "max_num_seqs": rng.choice([4, 8]),
            "max_num_batched_tokens": rng.choice([16, 48, 200]),
            "overlap": self.device != "cpu" or rng.random() < 0.7,
        }
        lookups = [None, {"method": "ngram", "prompt_lookup_min": 1}, {"method": "suffix"}]
        lookup = rng.choice(lookups)
        settings["speculative_config"] = self._head_config or lookup
        for nbytes in (int(2**14 * 1.4**power) for power in itertools.count()):
            settings["kv_cache_memory_bytes"] = nbytes
            try:
                self._start(device="cpu", **settings).shutdown()
            except ConfigError:
                assert nbytes < 2**23
                continue
            settings["kv_cache_memory_bytes"] = int(1.7 * nbytes)
            return self._start(device=self.device, **settings)

    def _lora(self, index, name=None):
        folder = self.adapters[index]
        return folder and LoRARequest(name or folder.name, index + 100 * bool(name), str(folder))

    # What is asked.

    def _tokens(self, count):
        return self.rng.choices(range(20, 250), k=count)

    def _draw(self, tenant):
        rng = self.rng
        stem = self._stems[rng.random() < 0.3][: rng.choice([0, 20, 35, 50, 50])]
        tokens = stem + self._tokens(rng.randint(1, 12))
        if rng.random() < 0.4:
            tokens += INVOCATION + self._tokens(2)
        sampling = rng.choice([{"temperature": 0}, {"temperature": 0.8, "top_k": 20}])
        repeats = {"logit_bias": {40: 7, 41: 6}}  # so that drafts are often right
        sampling |= rng.choice([{}, {}, repeats, repeats, {"repetition_penalty": 1.3}])
        if sampling["temperature"]:
            sampling["n"] = rng.choice([1, 1, 3])
        if rng.random() < 0.2:
            sampling["structured_outputs"] = StructuredOutputsParams(regex=PATTERN)
        params = SamplingParams(
            max_tokens=rng.randint(1, 32),
            seed=rng.getrandbits(32),
            logprobs=1,
            prompt_logprobs=rng.choice([None, None, 0]),
            **sampling,
        )
        adapter = rng.randrange(len(self.adapters))
        return Ask({"prompt_token_ids": tokens}, params, adapter, tenant, rng.choice([0, 0, -1]))

    async def _send(self, engine, ask, name=None, request_id=""):
        with await engine.open(self._lora(ask.adapter, name)) as model:
            model.caller = replace(OPERATOR, tenant=ask.tenant, weight=self.weights[ask.tenant])
            prompts = await tokenize_inputs(model, [read_input(ask.prompt)], tokenize_options(None))
            job = await engine.submit(
                model, prompts, ask.params, request_id=request_id, priority=ask.priority
            )
        [ask.output] = await job.results()
        return ask.output

    async def _storm(self, engine):
        rng = self.rng
        asks = []
        tasks = []
        for number in range(30):
            asks.append(self._draw(rng.choice("aaabc")))
            name = rng.choice([None, None, "swapped"])  # that name moves among the adapters
            tasks.append(asyncio.create_task(self._send(engine, asks[-1], name, str(number))))
            await asyncio.sleep(rng.choice([0, 0, 0, 0.01]))
            if rng.random() < 0.3:
                await self._disturb(engine, asks)
        await asyncio.gather(*tasks)
        return asks

    async def _disturb(self, engine, asks):
        rng = self.rng
        action = rng.choice(["abort"] * 3 + ["unload"] * 3 + ["reset", "pause"])
        if action == "abort":
            number = rng.randrange(len(asks))
            asks[number].may_be_aborted = True
            await engine.abort(str(number))
        elif action == "unload":
            await engine.remove_lora(rng.randrange(1, len(self.adapters)))
        elif action == "reset":
            await engine.reset_prefix_cache()
        else:
            mode = rng.choice(["abort", "wait", "keep"])
            for ask in asks:
                ask.may_be_aborted |= mode == "abort"
            await engine.pause_generation(mode=mode)
            await engine.resume_generation()

    async def _repeat_alone(self, engine):
        """A storm may leave no room for drafts, and this request has it all."""
        params = SamplingParams(max_tokens=24, seed=0, logprobs=1, logit_bias={40: 50, 41: 50})
        ask = Ask({"prompt_token_ids": [40, 41] * 4}, params, 0, "a")
        await self._send(engine, ask)
        return ask

    # What must hold.

    async def _check_shares(self, engine):
        """Give every tenant a backlog, one after the other. Each must advance by its weight."""
        params = SamplingParams(max_tokens=4, ignore_eos=True, temperature=0, logprobs=1)
        asks = []
        for tenant, weight in self.weights.items():
            for _ in range(int(16 * weight)):
                asks.append(Ask({"prompt_token_ids": self._tokens(20)}, params, 0, tenant))
        await asyncio.gather(*(self._send(engine, ask) for ask in asks))
        by_end = sorted(asks, key=lambda ask: ask.output.metrics.finished_time)
        first_half = Counter(ask.tenant for ask in by_end[: len(asks) // 2])
        for tenant, weight in self.weights.items():
            assert first_half[tenant] >= 0.6 * 8 * weight, f"{tenant} is short of its share"
        return self.rng.sample(asks, 4)

    async def _check_nothing_is_held(self, engine):
        for lora_id in await engine.list_loras():
            await engine.remove_lora(lora_id)
        await engine.reset_prefix_cache()  # twice, since stats are sent after the first's reply
        await engine.reset_prefix_cache()
        for _ in range(100):  # an upload may still be under way
            stats = engine.stats
            held = (stats.running, stats.waiting, stats.kv_usage, stats.adapter_bytes)
            if not any(held):
                break
            await asyncio.sleep(0.02)
        assert not any(held) and not engine.unfinished, f"something is still held: {held}"

    def _compare(self, ask, alone):
        output = ask.output
        assert output.adapter_digest == alone.adapter_digest
        if output.prompt_logprobs:
            self._compare_logprobs(
                output.prompt_token_ids[1:], output.prompt_logprobs[1:], alone.prompt_logprobs[1:]
            )
        for choice, expected in zip(output.outputs, alone.outputs, strict=True):
            pairs = zip(choice.token_ids, expected.token_ids, strict=False)
            same = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
            self._compare_logprobs(choice.token_ids[:same], choice.logprobs, expected.logprobs)
            if same < len(choice.token_ids):
                # Rounding may tip a draw. The distributions must still agree there.
                likeliest = min(expected.logprobs[same].values(), key=lambda each: each.rank)
                ours = max(each.logprob for each in choice.logprobs[same].values())
                assert ours == pytest.approx(likeliest.logprob, abs=self.tolerance), (
                    "logprobs differ"
                )
                self.seen["ties"] += 1
            elif choice.finish_reason == "abort":
                assert ask.may_be_aborted
                self.seen["aborted"] += 1
            else:
                assert choice.finish_reason == expected.finish_reason
                assert (choice.token_ids, choice.text) == (expected.token_ids, expected.text)
            if ask.params.structured_outputs and choice.finish_reason == "stop":
                assert re.fullmatch(PATTERN, choice.text)

    def _compare_logprobs(self, tokens, ours, expected):
        values = [position[token].logprob for token, position in zip(tokens, ours, strict=False)]
        wanted = [
            position[token].logprob for token, position in zip(tokens, expected, strict=False)
        ]
        assert len(values) == len(tokens)
        assert values == pytest.approx(wanted, abs=self.tolerance), "logprobs differ"


class ImageRound(Round):
    """Its `family` is one of VISION_FAMILIES. Most prompts have images, which often recur."""

    def _make_base(self):
        sizes = [(32, 24), (32, 24), (16, 48)]
        self._pictures = [
            Image.frombytes("RGB", size, self.rng.randbytes(3 * size[0] * size[1]))
            for size in sizes
        ]
        return save_vision_model(self.family, self.folder / "base")

    def _make_adapters(self):
        saved = [VISION_FAMILIES[self.family].projector]
        settings = [
            {"r": 8},
            {"r": 20, "use_dora": True},
            {"r": 3, "target_modules": r".*language_model.*q_proj"},
            {"r": 3, "target_modules": r".*language_model.*o_proj", "modules_to_save": saved},
        ]
        return [
            save_vision_adapter(self.base, self.folder / f"adapter-{seed}", seed, **each)
            for seed, each in enumerate(settings)
        ]

    def _draw(self, tenant):
        ask = super()._draw(tenant)
        pictures = self.rng.choices(self._pictures, k=self.rng.choice([0, 1, 1, 2]))
        if not pictures:
            return ask
        tokens = ask.prompt["prompt_token_ids"][:32]
        # Gemma 3's placeholder is the token that opens an image.
        placeholder = IMAGE_TOKEN + (self.family == "gemma3")
        for place in [20, 3][-len(pictures) :]:
            tokens.insert(place, placeholder)
        ask.prompt = {"prompt_token_ids": tokens, "multi_modal_data": {"image": pictures}}
        return ask


def _widened(settings):
    if "text_config" in settings:
        return {"text_config": settings["text_config"] | _widened(settings["text_config"])}
    return {name: width for name, width in _WIDTHS.items() if settings.get(name)}
