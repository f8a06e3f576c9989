"""`python -m tests.support.scripted serve ...`: a real server whose model says what a script says.

Each reply is forced by a grammar of its tokens, so the engine, the prefix cache and the readers of
replies all do their real work.
"""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

from manylora import StructuredOutputsParams
from manylora.cli import main
from manylora.frontend.frontend import Frontend

_MOST_TURNS = 8
"""An agent that is stuck in a loop is then given an answer."""


class Script:
    """Replies, each with the text in a prompt that calls for it. The last that applies is said."""

    def __init__(self, folder):
        self._replies = Path(folder, "replies.json")
        self._prompts = Path(folder, "prompts.jsonl")
        self.server_options = {
            "command": ("-m", "tests.support.scripted", "serve"),
            "env": {"MANYLORA_TEST_SCRIPT": str(folder)},
        }

    def write(self, *steps):
        self._replies.write_text(json.dumps(steps))
        self._prompts.write_text("")

    def prompts(self):
        """The prompts since `write`."""
        return [json.loads(line) for line in self._prompts.read_text().splitlines()]

    def reply_to(self, prompt):
        with self._prompts.open("a") as file:
            print(json.dumps(prompt), file=file)
        replies = [reply for cue, reply in json.loads(self._replies.read_text()) if cue in prompt]
        goes_on = replies and len(self.prompts()) <= _MOST_TURNS
        reply = replies[-1] if goes_on else "OK"
        for opening in "<think>\n", "<|channel>thought\n":
            if prompt.endswith(opening):
                reply = reply.removeprefix(opening)
        return reply


def _follow(script):
    submit = Frontend.submit

    async def scripted_submit(self, target, prompts, params, **options):
        [token_ids] = target.tokenizer.encode([script.reply_to(prompts[0].text)])
        grammar = "start: " + " ".join(f"<[{token}]>" for token in token_ids)
        params = replace(params, structured_outputs=StructuredOutputsParams(grammar=grammar))
        return await submit(self, target, prompts, params, **options)

    Frontend.submit = scripted_submit


if __name__ == "__main__":
    _follow(Script(os.environ["MANYLORA_TEST_SCRIPT"]))
    sys.exit(main())
