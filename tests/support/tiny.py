"""Tiny random models and adapters, from transformers and PEFT, and their reference outputs."""

from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
SPREAD = 5
"""Rounding errors are about normal, and thousands of them stay within four deviations, which is
five mean errors.
"""


def byte_tokenizer():
    """259 tokens: <pad>, <s>, </s> and one for each byte."""
    tokens = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=CHAT_TEMPLATE,
    )


def save_llama(folder, seed=0, **overrides):
    settings = {
        "vocab_size": 259,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "initializer_range": 0.1,
        "pad_token_id": 0,
    }
    torch.manual_seed(seed)
    AutoModelForCausalLM.from_config(LlamaConfig(**settings | overrides)).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return Path(folder)


def perturb(model, strength=0.1):
    """Stand in for training: move every trainable tensor, so that B is not zero."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) * strength)


def save_adapter(
    base, folder, seed=0, strength=0.1, auto_class=AutoModelForCausalLM, **lora_config
):
    torch.manual_seed(seed)
    config = LoraConfig(**{"r": 8, "lora_alpha": 8, "target_modules": "all-linear"} | lora_config)
    model = get_peft_model(auto_class.from_pretrained(base, dtype=torch.float32), config)
    perturb(model, strength)
    model.save_pretrained(folder)
    return Path(folder)


def reference_model(base, adapter=None, auto_class=AutoModelForCausalLM):
    model = auto_class.from_pretrained(base, dtype=torch.float32, attn_implementation="eager")
    return (PeftModel.from_pretrained(model, adapter) if adapter else model).eval()


@torch.no_grad()
def reference_logprobs(model, token_ids):
    """The logprob of each token after the first."""
    ids = torch.tensor([list(token_ids)], device=model.device)
    logits = model(input_ids=ids).logits[0, :-1].float()
    return logits.log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].cpu()


def mean_gap(ours, reference):
    return (torch.as_tensor(ours) - reference).abs().mean().item()


def largest_gap(ours, reference):
    """In float32 this takes the bound itself, 1e-4 on a tiny model: a hundred roundings of a logit
    of 10.

    In half precision the mean takes the bound, and this `SPREAD` times as much.
    """
    return (torch.as_tensor(ours) - reference).abs().max().item()
