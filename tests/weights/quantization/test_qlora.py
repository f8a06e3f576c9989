"""QLoRA for real: trained with PEFT on SmolLM2 in NF4, and served on the 16-bit checkpoint."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

from manylora import LLM, LoRARequest, SamplingParams
from tests.support.qlora import open_in_nf4
from tests.support.tiny import largest_gap, mean_gap, reference_logprobs

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TRAINED = (
    "THE SCHEDULER PLANS ONE STEP WHILE THE DEVICE RUNS THE LAST. AN ADAPTER COSTS WHAT IT WEIGHS."
)
HELD_OUT = (
    "A REQUEST NAMES ITS ADAPTER ONCE, AND KEEPS THAT VERSION TO THE END, EVEN IF ANOTHER IS "
    "LOADED."
)


@pytest.mark.slow
@pytest.mark.parametrize("double", [False, True])
def test_matches_peft(double, tmp_path, monkeypatch):
    import bitsandbytes

    quantize = bitsandbytes.functional.quantize_blockwise

    def to_nearest(scales, blocksize):
        """The library's CPU kernel misses the nearest code for one scale in 700. Its generic path
        does not.
        """
        state = quantize(scales, blocksize=blocksize)[1]
        return torch.ops.bitsandbytes.quantize_blockwise(scales.double(), state.code, blocksize)[
            0
        ], state

    monkeypatch.setattr(bitsandbytes.functional, "quantize_blockwise", to_nearest)
    settings = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": double}
    model = open_in_nf4(MODEL, bnb_4bit_use_double_quant=double)
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    optimizer, ids = (
        torch.optim.AdamW(model.parameters(), 5e-4),
        torch.tensor([tokenizer.encode(TRAINED)]),
    )
    for _ in range(4):
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.eval().save_pretrained(tmp_path)
    expected = reference_logprobs(model, tokens := tokenizer.encode(HELD_OUT))

    def served(*adapters, **settings):
        with LLM(MODEL, device="cpu", max_model_len=128, **settings) as llm:
            params, prompts = (
                SamplingParams(max_tokens=1, prompt_logprobs=0),
                [tokens] * len(adapters),
            )
            outputs = llm.generate(prompts, params, lora_request=list(adapters), use_tqdm=False)
        return [
            [at[token].logprob for token, at in zip(tokens, out.prompt_logprobs, strict=True) if at]
            for out in outputs
        ]

    adapter, overrides = (
        LoRARequest("qlora", 1, str(tmp_path)),
        {} if double else {"quantization_config": settings},
    )
    ours, without = served(adapter, None, quantization="bitsandbytes", hf_overrides=overrides)
    [unquantized] = served(adapter)
    print(
        [mean_gap(each, expected) for each in (ours, without, unquantized)],
        largest_gap(ours, expected),
    )
    assert largest_gap(ours, expected) < 1e-3
    assert mean_gap(without, expected) > 0.1 < mean_gap(unquantized, expected)
