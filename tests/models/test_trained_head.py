"""A mistake in a head's layout only lowers acceptance, so a head is trained for real weights."""

import itertools
import shutil

import pytest
import torch
from huggingface_hub import snapshot_download
from torch.nn.functional import cross_entropy, smooth_l1_loss
from transformers import AutoModelForCausalLM

from manylora import LLM, SamplingParams
from manylora.scheduler.drafts.head import HeadProposer
from tests.support.drafts import Mtp

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
ASKS = ["Explain {}.", "Why does {} matter?", "Give tips on {}.", "How do I learn about {}?"]
TOPICS = """sleep exercise cooking gardening saving reading music history travel weather coding art
teamwork recycling chess physics writing nutrition farming sailing running poetry astronomy
photography biology teaching hiking geography medicine law design fishing baking chemistry yoga
dancing swimming painting economics cycling"""
GREEDY = SamplingParams(temperature=0, max_tokens=96, ignore_eos=True)


def answer(llm, topics):
    texts = [ask.format(topic) for topic, ask in itertools.product(topics, ASKS)]
    outputs = llm.chat([[{"role": "user", "content": text}] for text in texts], GREEDY, False)
    return [(each.prompt_token_ids + each.outputs[0].token_ids)[-110:] for each in outputs]


def train(model, ids):
    with torch.no_grad():
        states = torch.cat([model.model(rows).last_hidden_state for rows in ids.split(8)])
    seen, labels = ids.unique(return_inverse=True)
    vocabulary = model.lm_head.weight[seen]
    head = Mtp(model.config).float()
    optimizer = torch.optim.AdamW(head.parameters(), 1e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=320)
    for rows in torch.randint(len(ids), (320, 2)):
        out = head(model.model.embed_tokens(ids[rows, 1:-1]), states[rows, :-2])
        loss = cross_entropy((out @ vocabulary.T).flatten(0, 1), labels[rows, 2:].flatten())
        (loss + 5 * smooth_l1_loss(out, states[rows, 1:-1])).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return head


@pytest.mark.slow
def test_a_trained_head_is_right_on_unseen_topics(tmp_path, monkeypatch):
    torch.manual_seed(0)
    topics = TOPICS.split()
    with LLM(BASE, device="cpu", max_model_len=256) as llm:
        lessons = answer(llm, topics[2:])
        expected = answer(llm, topics[:2])
    model = AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32).requires_grad_(False)
    source = snapshot_download(BASE, allow_patterns=["*.json", "model.safetensors"])
    shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    train(model, torch.tensor(lessons)).save_into(tmp_path)

    guesses = []
    monkeypatch.setattr(HeadProposer, "count_wanted", lambda *_: 1)
    monkeypatch.setattr(
        HeadProposer, "keep", lambda _, each, new: guesses.append((each, each.num_tokens, new[0]))
    )
    with LLM(str(tmp_path), device="cpu", max_model_len=256, max_num_seqs=1) as llm:
        assert answer(llm, topics[:2]) == expected
    guesses = [guess for guess in guesses if guess[1] < len(guess[0].tokens)]
    right = sum(each.tokens[position] == token for each, position, token in guesses)
    print(f"{right} of {len(guesses)} first guesses are right")
    assert right > 0.2 * len(guesses) > 100
