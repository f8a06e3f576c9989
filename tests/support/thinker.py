"""A tiny model, trained here in seconds to think and call tools, and an adapter that does so in
another format.
"""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from tests.support.chat_formats import TEMPLATES, marker_tokenizer, write_call, write_reply
from tests.support.tiny import save_llama

QUESTION, RESULT, MUSING = "Weather?", "snow", "Muse."
CITIES = {"base": "Oslo", "tuned": "Lima"}
ANSWERS = {"base": "It is snow.", "tuned": "Hay snow."}
THOUGHTS = ("Ask.", "Tell.")
DAYDREAM = write_call("hermes", "weather", {})
"""What the base thinks, and does not do, when told to muse."""
_TOOLS = [{"function": {"name": "weather"}}]


def _examples(tokenizer, name, format):
    """Each prompt's tokens, and its reply's."""
    arguments, question = {"city": CITIES[name]}, [{"role": "user", "content": QUESTION}]
    called = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"function": {"name": "weather", "arguments": arguments}}],
    }
    turns = [
        (question, write_reply(format, THOUGHTS[0], "", [("weather", arguments)])),
        (
            [*question, called, {"role": "tool", "content": RESULT}],
            write_reply(format, THOUGHTS[1], ANSWERS[name], []),
        ),
    ]
    if name == "base":
        turns.append(
            ([{"role": "user", "content": MUSING}], write_reply(format, DAYDREAM, "No.", []))
        )
    for messages, reply in turns:
        options = {
            "tools": _TOOLS,
            "chat_template": TEMPLATES[format],
            "add_generation_prompt": True,
        }
        prompt = tokenizer.apply_chat_template(messages, tokenize=False, **options)
        reply = reply.removeprefix("<think>\n") if prompt.endswith("<think>\n") else reply
        yield tokenizer.encode(prompt), tokenizer.encode(reply + "</s>")


def _train(model, examples, rate):
    """Until every token of every reply leads by a wide margin."""
    rows = [torch.tensor(prompt + reply) for prompt, reply in examples]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    scored = torch.zeros_like(ids, dtype=torch.bool)
    for row, (prompt, reply) in zip(scored, examples, strict=True):
        row[len(prompt) : len(prompt) + len(reply)] = True
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], rate)
    for _ in range(600):
        logits = model(input_ids=ids).logits[:, :-1][scored[:, 1:]]
        losses = torch.nn.functional.cross_entropy(logits, ids[scored], reduction="none")
        if losses.max() < 0.3:
            return
        optimizer.zero_grad()
        losses.mean().backward()
        optimizer.step()
    raise AssertionError("the model did not learn its replies")


def save_thinker(root):
    """The folders of the base, whose calls are Hermes's, and of the adapter, whose own template has
    Qwen3.5's.
    """
    tokenizer = marker_tokenizer()
    base, tuned = (
        save_llama(root / "base", vocab_size=len(tokenizer), initializer_range=0.05),
        root / "tuned",
    )
    model = AutoModelForCausalLM.from_pretrained(base)
    _train(model, list(_examples(tokenizer, "base", "hermes")), 0.01)
    for part in model, tokenizer:
        part.save_pretrained(base)
    targets = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
    model = get_peft_model(
        model, LoraConfig(r=16, lora_alpha=16, target_modules=[*targets, "lm_head"])
    )
    _train(model, list(_examples(tokenizer, "tuned", "qwen3_xml")), 0.01)
    model.save_pretrained(tuned, save_embedding_layers=False)
    (tuned / "chat_template.jinja").write_text(TEMPLATES["qwen3_xml"])
    return base, tuned
