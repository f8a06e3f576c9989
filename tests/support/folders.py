"""Folders that look like adapters and models, for code that handles their files without parsing the
weights.
"""

from pathlib import Path


def write(folder, files):
    for name, data in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.encode() if isinstance(data, str) else data)
    return Path(folder)


def adapter_contents(weights="weights", prefix=""):
    return {f"{prefix}adapter_config.json": "{}", f"{prefix}adapter_model.safetensors": weights}


def write_adapter(folder, weights="weights", extras=()):
    return write(folder, adapter_contents(weights) | dict(extras))


def files_in(folder):
    return {
        file.relative_to(folder).as_posix() for file in Path(folder).rglob("*") if file.is_file()
    }
