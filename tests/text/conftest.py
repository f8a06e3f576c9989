import functools
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from manylora.text.profile import TextProfiles

HUB = {
    "byte-level": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "wordpiece": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "roberta": "FacebookAI/roberta-base",
}


@pytest.fixture(scope="session")
def real(tmp_path_factory):
    """The folder and the profile of a real tokenizer, or of a small one in Llama 2's style."""

    @functools.cache
    def real(kind):
        if kind in HUB:
            folder = Path(
                snapshot_download(HUB[kind], allow_patterns=["config.json", "tokenizer*.json"])
            )
        else:
            from transformers import LlamaTokenizer

            pieces = [
                "<unk>",
                "<s>",
                "</s>",
                *(f"<0x{byte:02X}>" for byte in range(256)),
                *"▁abc",
                "▁a",
                "▁b",
                "ab",
            ]
            vocab, merges = (
                {piece: i for i, piece in enumerate(pieces)},
                [("▁", "a"), ("▁", "b"), ("a", "b")],
            )
            folder = tmp_path_factory.mktemp("byte-fallback")
            LlamaTokenizer(vocab=vocab, merges=merges, add_bos_token=True).save_pretrained(folder)
        return folder, TextProfiles(folder, folder).base

    return real
