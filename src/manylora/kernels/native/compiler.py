"""From a kernel to machine code, which is kept on disk for later processes."""

import functools
import hashlib
import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite
from llvmlite import binding

from manylora.kernels.native.builder import BARRIER, ENTRY_POINT, write_module
from manylora.kernels.native.processor import Processor
from manylora.kernels.native.record import Signature
from manylora.version import __version__

logger = logging.getLogger(__name__)

_CHECKSUM_BYTES = 32


@functools.cache
def host() -> Processor:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    try:
        features = binding.get_host_cpu_features().flatten()
    except RuntimeError:  # on some systems the processor's name is all that LLVM can find
        features = ""
    return Processor(binding.get_process_triple(), binding.get_host_cpu_name(), features)


def load(kernel: Callable[..., None], signature: Signature, barrier: int) -> tuple[int, Any]:
    """Return the address of the kernel's code, and the object that keeps it in memory."""
    processor = host()
    # After an upgrade, a process that still runs the old release reads the new one's files.
    versions = (__version__, _sources(), llvmlite.__version__)
    identity = (versions, processor, kernel.__module__, signature)
    name = f"{kernel.__name__}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}"
    code = _read_cached(name)
    if code is None:
        code = compile_kernel(kernel, signature, processor)
        _write_cached(name, code)

    binding.add_symbol(BARRIER, barrier)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), _machine(processor))
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine.get_function_address(ENTRY_POINT), engine


def compile_kernel(
    kernel: Callable[..., None], signature: Signature, processor: Processor
) -> bytes:
    machine = _machine(processor)
    module = binding.parse_assembly(write_module(kernel, signature, processor))
    module.data_layout = str(machine.target_data)
    module.verify()
    options = binding.create_pipeline_tuning_options(speed_level=1)
    # Kernels are vectorized and unrolled as they are written.
    options.loop_vectorization = False
    options.slp_vectorization = False
    options.loop_unrolling = False
    passes = binding.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return machine.emit_object(module)


def _machine(processor: Processor) -> binding.TargetMachine:
    target = binding.Target.from_triple(processor.triple)
    return target.create_target_machine(processor.name, processor.features, opt=2, jit=True)


@functools.cache
def _sources() -> str:
    """Return a hash of all the files that could shape a CPU kernel."""
    kernels = Path(__file__).parent.parent
    digest = hashlib.sha256()
    for path in sorted(kernels.rglob("*.py")):
        if not path.is_relative_to(kernels / "cuda"):
            digest.update(path.read_bytes())
    return digest.hexdigest()


def _cache_folder() -> Path:
    """It holds code, so it lies apart from the disk cache, which holds what clients upload."""
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(home, "manylora-kernels")


def _read_cached(name: str) -> bytes | None:
    try:
        stored = (_cache_folder() / name).read_bytes()
    except (OSError, RuntimeError):  # the second, if the user has no home
        return None
    code = stored[_CHECKSUM_BYTES:]
    if hashlib.sha256(code).digest() != stored[:_CHECKSUM_BYTES]:
        return None
    return code


def _write_cached(name: str, code: bytes) -> None:
    try:
        folder = _cache_folder()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as holder:
            draft = Path(holder, name)
            draft.write_bytes(hashlib.sha256(code).digest() + code)
            draft.replace(folder / name)
    except (OSError, RuntimeError) as error:
        logger.debug("The kernel %s is not cached, so each start compiles it: %s", name, error)
