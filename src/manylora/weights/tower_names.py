"""The names that a vision tower's tensors have had, in checkpoints and in adapters alike."""

_FORMER_PREFIXES = (
    ("vision_tower.vision_model.", "vision_tower."),  # Gemma 3 in transformers 4
    ("vision_embedder.", "embed_vision."),  # Gemma 4 12B as it was published
)
_BARE_PARAMETERS = (".mm_input_projection_weight", ".position_embedding_table", ".pos_embedding")
_PROJECTION = "embed_vision.embedding_projection"
_NESTED_PROJECTION = "embed_vision.multimodal_embedder.embedding_projection"


def spellings(path: str) -> list[str]:
    """What a path, without its outer modules, may be called in today's transformers."""
    found = [path]
    for former, current in (*_FORMER_PREFIXES, (_PROJECTION, _NESTED_PROJECTION)):
        if path.startswith(former):
            found.append(current + path.removeprefix(former))
    return found


def as_clamping_module(path: str) -> str:
    """Name a product in Gemma 4's tower after the module that clamps it, as Unsloth targets it."""
    return path.removesuffix(".linear") if "vision_tower." in path else path


def as_module_weight(key: str) -> str:
    """Name a parameter that has no module of its own as if it were one's weight."""
    return f"{key}.weight" if key.endswith(_BARE_PARAMETERS) else key
