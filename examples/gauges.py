"""Teach SmolVLM to read a gauge, with LoRA on its vision tower, on pictures that this script draws.

python examples/gauges.py train gauges
manylora serve HuggingFaceTB/SmolVLM-256M-Instruct --lora-modules gauges=gauges
python examples/gauges.py test gauges
"""

import argparse
import base64
import io
import math
import random
from pathlib import Path

from PIL import Image, ImageDraw

BASE = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Is the tank empty, half or full? Answer in one word."
ANGLES = {"Empty": (145, 175), "Half": (75, 105), "Full": (5, 35)}
"""Where the needle may point for each answer, in degrees from the right."""
TARGETS = (
    r".*vision_model\.encoder\.layers\.(10|11)\..*(q_proj|v_proj|fc1|fc2)"
    r"|.*connector\.modality_projection\.proj"
    r"|.*text_model\.layers\.\d+\.self_attn\.(q_proj|v_proj)"
)
"""Only the tower's last two layers, which keeps the backward pass short enough for a CPU."""
ONE_TILE = {"do_image_splitting": False, "size": {"longest_edge": 512}}
STEPS = 40
TEST_PICTURES = 30


def draw_gauge(answer, rng):
    def colour(low, high):
        return tuple(rng.randint(low, high) for _ in range(3))

    def point(degrees, distance):
        angle = math.radians(degrees)
        return x + distance * math.cos(angle), y - distance * math.sin(angle)

    picture = Image.new("RGB", (320, 240), colour(190, 255))
    draw = ImageDraw.Draw(picture)
    x = rng.randint(150, 170)
    y = rng.randint(170, 195)
    radius = rng.randint(120, 140)
    ink = colour(0, 90)
    draw.pieslice((x - radius, y - radius, x + radius, y + radius), 180, 360, "white", ink, 4)
    for degrees in range(0, 181, 15):
        draw.line([point(degrees, 0.88 * radius), point(degrees, radius)], ink, 3)
    needle = point(rng.uniform(*ANGLES[answer]), 0.85 * radius)
    draw.line([(x, y), needle], (rng.randint(170, 255), 0, 0), rng.randint(7, 11))
    draw.ellipse((x - 10, y - 10, x + 10, y + 10), ink)
    return picture


def train(folder):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForImageTextToText, AutoProcessor

    torch.manual_seed(0)
    rng = random.Random(0)
    processor = AutoProcessor.from_pretrained(BASE, **ONE_TILE)
    model = AutoModelForImageTextToText.from_pretrained(BASE, dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(r=8, lora_alpha=16, target_modules=TARGETS))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, STEPS)
    content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    prompt = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )

    for step in range(STEPS):
        total = 0.0
        for answer in ANGLES:
            reply = f" {answer}.<end_of_utterance>"
            inputs = processor(
                text=prompt + reply, images=[draw_gauge(answer, rng)], return_tensors="pt"
            )
            labels = inputs["input_ids"].clone()
            labels[:, : -len(processor.tokenizer.tokenize(reply))] = -100
            loss = model(**inputs, labels=labels).loss / len(ANGLES)
            loss.backward()
            total += loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        print(f"step {step + 1}: loss {total:.3f}", flush=True)

    model.save_pretrained(folder)
    # With these files, the server gives this adapter one tile, where the base gets up to 17.
    processor.save_pretrained(folder)


def test(name, url):
    from openai import OpenAI

    client = OpenAI(base_url=f"{url}/v1", api_key="none")
    # The base is asked about one tile too, so that both models see the same pixels.
    settings = {BASE: {"mm_processor_kwargs": ONE_TILE}, name: {}}
    right = dict.fromkeys(settings, 0)
    rng = random.Random(1)
    for answer in list(ANGLES) * (TEST_PICTURES // len(ANGLES)):
        file = io.BytesIO()
        draw_gauge(answer, rng).save(file, "PNG")
        image_url = {"url": "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()}
        content = [
            {"type": "image_url", "image_url": image_url},
            {"type": "text", "text": QUESTION},
        ]
        for model, extra_body in settings.items():
            reply = client.chat.completions.create(
                model=model,
                messages=[{"role": "user", "content": content}],
                temperature=0,
                max_tokens=4,
                extra_body=extra_body,
            )
            right[model] += answer.lower() in reply.choices[0].message.content.lower()
    for model, count in right.items():
        print(f"{model}: {count} of {TEST_PICTURES} right")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("train").add_argument("folder", type=Path)
    testing = commands.add_parser("test")
    testing.add_argument("name", help="the adapter's name on the server")
    testing.add_argument("--url", default="http://localhost:8000")
    args = parser.parse_args()
    if args.command == "train":
        train(args.folder)
    else:
        test(args.name, args.url)


if __name__ == "__main__":
    main()
