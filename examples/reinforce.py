"""Reinforcement learning on a CPU: manylora samples, PEFT learns, and each update is pushed back
from memory.

    python examples/reinforce.py

The reward is for answers that say "you" or "your" early. It needs the `check` extra, for PEFT.
"""

import argparse
import random
import re

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from transformers import AutoModelForCausalLM

from manylora import LLM, SamplingParams

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = [
    "rain",
    "bread",
    "the moon",
    "trains",
    "tea",
    "chess",
    "bees",
    "maps",
    "sleep",
    "salt",
    "jazz",
    "snow",
]
TEMPERATURE, GROUP, TOKENS = 0.9, 16, 10


def reward(text):
    return float(bool(re.search(r"\byour?\b", text, re.IGNORECASE)))


def logprobs_of(policy, prompt, answers):
    """Of each answer's tokens, under the same temperature as the sampler's."""
    ids = torch.tensor([prompt + answer.token_ids for answer in answers])
    logits = policy(input_ids=ids, logits_to_keep=TOKENS + 1).logits[:, :-1] / TEMPERATURE
    return logits.log_softmax(-1).gather(2, ids[:, -TOKENS:, None])[..., 0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=16)
    steps = parser.parse_args().steps
    torch.manual_seed(0)
    config = LoraConfig(
        r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"
    )
    policy = get_peft_model(AutoModelForCausalLM.from_pretrained(BASE, dtype=torch.float32), config)
    optimizer = torch.optim.Adam(
        [each for each in policy.parameters() if each.requires_grad], lr=1e-3
    )
    llm = LLM(BASE, device="cpu", dtype="float32", logprobs_mode="processed_logprobs")
    params = SamplingParams(
        n=GROUP, temperature=TEMPERATURE, max_tokens=TOKENS, ignore_eos=True, logprobs=0
    )

    for step, topic in enumerate(random.Random(0).choices(TOPICS, k=steps)):
        weights = get_peft_model_state_dict(policy)
        adapter = llm.llm_engine.add_lora_from_tensors(
            "policy", 1, weights, policy.peft_config["default"]
        )
        chat = [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": f"Any advice on {topic}?"},
        ]
        [output] = llm.chat(chat, params, lora_request=adapter, use_tqdm=False)
        answers = output.outputs
        rewards = torch.tensor([reward(answer.text) for answer in answers])
        sampled = torch.tensor(
            [
                [at[token].logprob for token, at in zip(a.token_ids, a.logprobs, strict=True)]
                for a in answers
            ]
        )
        learned = logprobs_of(policy, output.prompt_token_ids, answers)
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
        loss = -((learned - sampled).exp() * advantages[:, None]).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        gap = (learned - sampled).abs().max()
        print(
            f"step {step:2}  reward {rewards.mean():.2f}  logprob gap {gap:.0e}  "
            f"{answers[0].text!r}",
            flush=True,
        )


if __name__ == "__main__":
    main()
