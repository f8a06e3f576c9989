"""Timing a llama.cpp server, against a stand-in that answers as llama-server does."""

import json
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from manylora.bench.plan import LLAMA_CPP, plan_sessions
from manylora.bench.subject import open_subject
from manylora.bench.suites.offline import CPU_WORKLOADS
from manylora.bench.systems import start_system
from manylora.errors import ConfigError

MIXED = next(each for each in CPU_WORKLOADS if each.name == "cpu-mixed").limited(3, 5, 4)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer()

    def do_POST(self):
        self.server.bodies.append(json.loads(self.rfile.read(int(self.headers["content-length"]))))
        self.answer()

    def answer(self):
        answer = self.server.answers[self.path]
        self.send_response(401 if answer is None else 200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())


@pytest.fixture
def server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.bodies = []
        server.answers = {
            "/props": {"build_info": "b1", "model_path": "tiny.gguf", "total_slots": 4},
            "/lora-adapters": [{"id": number, "scale": 1.0} for number in range(4)],
            "/v1/models": {"data": [{"meta": {"n_vocab": 512}}]},
            "/completion": {"tokens_predicted": 4},
        }
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def time_cases(url, scratch):
    *_, session = plan_sessions(
        [replace(MIXED, model="tiny")],
        {"tiny": open_subject("tiny", scratch, "cpu", "auto")},
        [LLAMA_CPP],
        baseline=True,
        peer_baseline=True,
        settings={},
        llama_cpp_url=url,
    )
    system = start_system(session)
    for case in session.cases:
        system.prepare(case.batch)
        assert system.time(case.batch) > 0
    return system


def test_each_request_has_its_own_adapter_alone(server, tmp_path):
    system = time_cases(f"http://127.0.0.1:{server.server_port}", tmp_path)
    used = [[each["id"] for each in body["lora"] if each["scale"]] for body in server.bodies]
    assert used[:3] == [[], [], []] and sorted(used[3:]) == [[0], [1], [2]]
    assert {(len(body["prompt"]), body["cache_prompt"]) for body in server.bodies} == {(5, False)}
    assert system.notes()["server"]["build_info"] == "b1"


@pytest.mark.parametrize(
    ("answers", "cause"),
    [
        ({"/lora-adapters": []}, "3 adapters, and the server .* has 0"),
        ({"/v1/models": {"data": [{"meta": {"n_vocab": 9}}]}}, "has 9 tokens, and tiny has 512"),
        ({"/completion": {"tokens_predicted": 3}}, "fewer tokens"),
        ({"/props": None}, "answered 401"),
    ],
)
def test_a_server_that_does_other_work_is_refused(server, answers, cause, tmp_path):
    server.answers |= answers
    with pytest.raises(ConfigError, match=cause):
        time_cases(f"http://127.0.0.1:{server.server_port}", tmp_path)


def test_an_address_needs_its_scheme(tmp_path):
    with pytest.raises(ConfigError, match="such as http://"):
        time_cases("127.0.0.1", tmp_path)
