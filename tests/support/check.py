"""`manylora check` on the CPU."""

import contextlib
import io
import json

from manylora.cli import main


def check(*arguments):
    """Return the report, whose verdict must agree with the exit status."""
    with contextlib.redirect_stdout(io.StringIO()) as output:
        status = main(["check", *map(str, arguments), "--json", "--device", "cpu"])
    report = json.loads(output.getvalue())
    assert report["ok"] == (status == 0) == (report["verdict"] == "ok"), report
    return report


def assert_check_passes(base, adapter):
    report = check(base, adapter)
    assert report["verdict"] == "ok", report
    assert report["gaps"]["peft"] < 1e-4 < 0.01 < report["gaps"]["base"], report
    return report
