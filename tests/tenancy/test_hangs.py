"""An engine that is stopped counts as hung. One that is slow, or idle, does not."""

import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from manylora.concurrency import processes as ipc
from tests.support.server import serve, wait_until


def test_a_stall_is_counted_in_looks_and_work_is_not_one(monkeypatch):
    used = [0.0]
    monkeypatch.setattr(psutil.Process, "cpu_times", lambda _: (used[0], 0.0))
    looks, stall = round(30 / ipc.LOOK_SECONDS), ipc.Stall(psutil.Process().pid)
    for _ in range(10 * looks):  # a long step that gets a twentieth of a core
        used[0] += ipc.LOOK_SECONDS / 20
        assert not stall.has_lasted(30)
    assert [stall.has_lasted(30) for _ in range(looks)][-1]


@pytest.mark.slow
def test_a_stopped_engine_fails_its_requests_and_its_health(tiny_llama):
    with serve(tiny_llama, "--hang-timeout", "3") as server, ThreadPoolExecutor() as pool:
        [engine] = [
            child for child in server.descendants() if "manylora.engine.process" in child.cmdline()
        ]
        # Idle for longer than the timeout, it still answers.
        time.sleep(4)
        assert server.post("/v1/completions", prompt="Hi", max_tokens=1).status_code == 200
        engine.send_signal(signal.SIGSTOP)
        waiting = pool.submit(server.post, "/v1/completions", prompt="Hi")
        health = wait_until(
            lambda: (answer := server.http.get("/health")).status_code == 503 and answer
        )
        assert "no progress" in health.text and "--hang-timeout" in health.text
        assert waiting.result().status_code == 503
        assert server.process.wait(60) == 1
        assert not engine.is_running()


@pytest.mark.slow
def test_sigterm_stops_a_server_that_waits_for_a_silent_store(tiny_llama, s3_server):
    with socket.create_server(("127.0.0.1", 0)) as silent, ThreadPoolExecutor() as pool:
        endpoint = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        with serve(
            tiny_llama,
            "--adapter-source",
            "s3://bucket/all",
            "--shutdown-timeout",
            "1",
            env=endpoint,
        ) as server:
            waiting = pool.submit(server.post, "/v1/completions", model="cold", prompt="Hi")
            with silent.accept()[0]:
                server.process.terminate()
                assert (waiting.result().status_code, "is stopping" in waiting.result().text) == (
                    503,
                    True,
                )
                assert server.process.wait(60) == 0
