"""The model's folder and the adapters that a traffic run serves.

They are made once for each scratch folder.
"""

import fcntl
import hashlib
import json
import os
import platform
from pathlib import Path
from typing import NamedTuple

from manylora.bench.shapes import SHAPES
from manylora.bench.subject import open_subject, resolve_device, write_adapters
from manylora.bench.suites.traffic import ADAPTERS
from manylora.bench.vocabulary import write_tokenizer
from manylora.errors import ConfigError

_FORMAT = 1
_SHAPE_CHANGES = {"max_position_embeddings": 40960, "bos_token_id": 1, "eos_token_id": 2}


class Files(NamedTuple):
    model: str
    adapter_root: str
    adapter_bytes: int
    random_weights: bool
    vocab_size: int
    max_length: int
    dtype: str
    device: str
    card: str | None

    @property
    def exist(self) -> bool:
        adapters = (Path(self.adapter_root, adapter.name) for adapter in ADAPTERS)
        return Path(self.model, "config.json").exists() and all(map(Path.exists, adapters))


def prepare(name: str, scratch: Path, device: str, dtype: str) -> Files:
    """Runs that start together share the work.

    For a built-in shape, later ones need not even import torch.
    """
    key = (
        _FORMAT,
        SHAPES.get(name),
        device,
        dtype,
        platform.node(),
        os.environ.get("CUDA_VISIBLE_DEVICES"),
        scratch,
    )
    note = scratch / f"traffic-{hashlib.sha256(repr(key).encode()).hexdigest()[:12]}.json"
    try:
        scratch.mkdir(parents=True, exist_ok=True)
        with open(scratch / "traffic.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if name not in SHAPES:
                return _write(name, scratch, device, dtype)
            if note.exists():
                files = Files(**json.loads(note.read_text()))
                if files.exist:
                    return files
            files = _write(name, scratch, device, dtype)
            draft = note.with_suffix(".draft")
            draft.write_text(json.dumps(files._asdict()))
            draft.replace(note)
            return files
    except OSError as error:
        raise ConfigError(
            f"{scratch} cannot be used ({error}). Name another --scratch folder."
        ) from None


def _write(name: str, scratch: Path, device: str, dtype: str) -> Files:
    import torch

    subject = open_subject(name, scratch, resolve_device(device), dtype)
    if subject.task != "generate":
        raise ConfigError(
            f"{name} is a model for the task {subject.task!r}. Give --model one that generates "
            "text."
        )
    folder = subject.folder
    max_length = subject.max_length
    if subject.random_weights:
        folder = scratch / f"{name}-text"
        max_length = _SHAPE_CHANGES["max_position_embeddings"]
        folder.mkdir(exist_ok=True)
        write_tokenizer(folder, subject.vocab_size, SHAPES[name]["model_type"])
        (folder / "config.json").write_text(
            json.dumps({**SHAPES[name], **_SHAPE_CHANGES}, indent=2)
        )
    write_adapters(subject, ADAPTERS)
    card = None
    if subject.device != "cpu":
        card = torch.cuda.get_device_name(subject.device)
        torch.cuda.empty_cache()
    return Files(
        model=str(folder),
        adapter_root=str(subject.adapter_root),
        adapter_bytes=subject.adapter_bytes(ADAPTERS),
        random_weights=subject.random_weights,
        vocab_size=subject.vocab_size,
        max_length=max_length,
        dtype=subject.dtype,
        device=subject.device,
        card=card,
    )
