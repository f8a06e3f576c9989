"""Drives an Engine on a thread through its own protocol, below the front end."""

import itertools
import queue
import threading
from dataclasses import dataclass, field

import numpy as np

from manylora.config.engine import EngineConfig
from manylora.engine.engine import Engine
from manylora.protocol import LoadAdapter, Progress, Reply, Request, Sampling, Shutdown, Submit
from manylora.sources import identify
from tests.support.tiny import largest_gap, mean_gap, reference_logprobs


@dataclass
class Answer:
    prompt: list
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    last: object = None

    def gap(self, reference):
        """The mean distance of every logprob that was returned from the reference model's."""
        return mean_gap(*self._beside(reference))

    def largest_gap(self, reference):
        return largest_gap(*self._beside(reference))

    def _beside(self, reference):
        ours = [entry.logprob for entry in self.prompt_logprobs + self.logprobs]
        return ours, reference_logprobs(reference, self.prompt + self.tokens)[-len(ours) :]


class Driver:
    """Steps overlap unless a test says otherwise, so that the GPU's order of events runs on every
    device.
    """

    def __init__(self, model, **settings):
        settings = {"overlap": True} | settings
        self._events, self._ids = queue.SimpleQueue(), itertools.count()
        self._thread = threading.Thread(
            target=self._serve, args=(EngineConfig(model=str(model), **settings),)
        )
        self._thread.start()
        self.engine = self._next()

    def _serve(self, config):
        try:
            self._events.put(engine := Engine(config, self._events.put))
            engine.run()
        except BaseException as error:
            self._events.put(error)

    def _next(self):
        if isinstance(event := self._events.get(timeout=600), BaseException):
            raise event
        if isinstance(event, Progress):
            self.stats = event.stats
        return event

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.engine.send(Shutdown())
        self._thread.join()
        del self.engine

    def load(self, folder):
        self.engine.send(LoadAdapter(0, identify(folder.name, folder, 2**34)))
        while not isinstance(event := self._next(), Reply):
            pass
        if event.error:
            raise event.error
        return event.value

    def generate(self, work, **sampling):
        """One answer for each (prompt, adapter) or (prompt, adapter, own sampling settings), all
        submitted at once.
        """
        defaults = {"max_tokens": 6, "temperature": 0, "logprobs": 0} | sampling
        requests = [
            Request(
                id=str(next(self._ids)),
                token_ids=prompt,
                adapter=adapter,
                params=Sampling(**defaults | dict(*own)),
                images=_images(prompt),
            )
            for prompt, adapter, *own in work
        ]
        return self._answer(requests)

    def pool(self, work):
        """One answer for each (prompt, adapter, Pooling), all submitted at once."""
        return self._answer(
            [
                Request(
                    id=str(next(self._ids)),
                    token_ids=ids,
                    adapter=adapter,
                    params=how,
                    images=_images(ids),
                )
                for ids, adapter, how in work
            ]
        )

    def _answer(self, requests):
        answers = {request.id: Answer(_as_list(request.token_ids)) for request in requests}
        self.engine.send(Submit(requests))
        unfinished = len(requests)
        while unfinished:
            for update in getattr(self._next(), "updates", ()):
                answer = answers[update.request_id]
                answer.tokens += update.token_ids
                answer.logprobs += update.logprobs or []
                answer.prompt_logprobs += update.prompt_logprobs or []
                answer.last = update
                unfinished -= update.finish_reason is not None
        return list(answers.values())


def _images(prompt):
    """A prompt is a list of token ids, which may be an `ImagePrompt`."""
    return getattr(prompt, "images", ())


def _as_list(prompt):
    return prompt if _images(prompt) else list(prompt)


def random_prompt(length, seed, vocabulary=259):
    return np.random.default_rng(seed).integers(3, vocabulary, length).tolist()
