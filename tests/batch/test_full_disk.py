"""`manylora run-batch` on a disk that fills up. A limit on a file's size stands in for it."""

import json
import resource
import subprocess
import sys

from manylora.batch import lines
from manylora.batch.ledger import Ledger


def write_input(path, count):
    line = {"url": "/v1/completions", "body": {"prompt": "Hi"}}
    path.write_text("".join(json.dumps({"custom_id": n} | line) + "\n" for n in range(count)))


def run_batch(folder, file_bytes=resource.RLIM_INFINITY):
    command = ["run-batch", "base", "-i", folder / "in.jsonl", "-o", folder / "out.jsonl"]
    return subprocess.run(
        [sys.executable, "-B", "-m", "manylora", *command],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (file_bytes, file_bytes)),
        capture_output=True,
        text=True,
    )


def test_no_draft_keeps_the_disk_full_and_no_result_is_lost(tmp_path):
    write_input(tmp_path / "in.jsonl", 30)
    ledger = Ledger(tmp_path / "in.jsonl", tmp_path / "out.jsonl", "base")
    for number in range(30):
        ledger.record(number + 1, lines.result(number, 200, b'"%b"' % (b"x" * 2000)))
    ledger.close()

    failed = run_batch(tmp_path, file_bytes=20_000)
    assert failed.returncode == 1 and "run the same command" in failed.stderr
    assert {file.name for file in tmp_path.iterdir()} == {"in.jsonl", "out.jsonl.partial"}
    assert run_batch(tmp_path).returncode == 0
    assert len((tmp_path / "out.jsonl").read_text().splitlines()) == 30


def test_an_index_without_room_names_the_cure(tmp_path):
    write_input(tmp_path / "in.jsonl", 50_000)
    failed = run_batch(tmp_path, file_bytes=65_536)
    assert failed.returncode == 1
    assert "TMPDIR" in failed.stderr and "Traceback" not in failed.stderr
