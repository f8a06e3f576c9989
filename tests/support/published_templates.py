"""The chat templates of published models, which TRL's wheel ships."""

import importlib.util
from pathlib import Path


def published_templates():
    """Each template's file by its name, or none where TRL is not installed."""
    spec = importlib.util.find_spec("trl")  # importing it takes seconds
    files = Path(spec.origin).parent.glob("chat_templates/*.jinja") if spec else []
    return {file.stem: file for file in sorted(files)}
