"""The pad token that a classifier's adapter was trained with."""

from manylora.adapters.vocabulary.tokenizer import declared_pad, find_token
from manylora.models.pooling.recipe import Files, RecipeError, read_json


def own_pad_id(files: Files, base_files: Files, base_id: int | None) -> int | None:
    """Its config's, or else its tokenizer's.

    A tokenizer that only repeats the base's leaves the base's id.
    """
    config = read_json(files, "config.json")
    text = config.get("text_config")
    stated = (text if isinstance(text, dict) else config).get("pad_token_id")
    if stated is not None:
        if type(stated) is not int or abs(stated) >= 2**31:
            raise RecipeError(
                f"config.json has pad_token_id {stated!r:.100}; it must be a token id."
            )
        return stated
    token = declared_pad(files)
    if token is None or (base_id is not None and token == declared_pad(base_files)):
        return base_id
    for folder in files, base_files:
        found = find_token(folder, token)
        if found is not None:
            return found
    raise RecipeError(
        f"The tokenizer's pad token is {token!r:.100}, whose id is unknown. Save the model's "
        "config, with its pad_token_id, beside the adapter."
    )
