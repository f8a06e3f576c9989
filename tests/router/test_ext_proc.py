"""The picker reads a compiled schema, which must not fall behind its source."""

import subprocess
import sys
from importlib.resources import files

import pytest


def test_the_compiled_schema_is_that_of_the_proto_file(tmp_path):
    pytest.importorskip("grpc_tools")
    folder = files("manylora.router.envoy")
    compiled = tmp_path / "ext_proc.binpb"
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I."]
    subprocess.run(
        [*protoc, f"--descriptor_set_out={compiled}", "ext_proc.proto"], cwd=folder, check=True
    )
    assert compiled.read_bytes() == (folder / "ext_proc.binpb").read_bytes()
