"""Train the demo's adapters with PEFT, on a CPU, from data made by the templates below.

    python examples/train.py [json] [sql] [current]

`json` and `sql` read the same requests and answer in their own form. `current` is a reranker, with
its own scoring head, for a help centre that wants its current pages above the outdated ones.
"""

import argparse
import json
import random
import re
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.functional import cross_entropy
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

CHAT_BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
RERANK_BASE = "cross-encoder/ms-marco-MiniLM-L6-v2"
TEST_EXAMPLES = 24

# The last two of each list are kept for testing.
TABLES = re.findall(
    r"\w+",
    """orders invoices refunds payments bookings quotes claims bills loans sales tickets
    donations deposits expenses purchases subscriptions contracts shipments repairs grants
    fines leases trips bids credits charges receipts deals salaries withdrawals reservations
    budgets rentals transfers""",
)
FIRST_NAMES = re.findall(
    r"\w+",
    """Ana Ben Chen David Elena Farid Grace Hugo Ines Jamal Kofi Lena Marco Nadia Omar Paula
    Quentin Rosa Sven Tariq Uma Victor Wei Ximena Yuki Zoe Priya Tom""",
)
LAST_NAMES = re.findall(
    r"\w+",
    """Silva Miller Wang Cohen Rossi Khan Okafor Martin Sato Novak Dubois Garcia Ivanov Jensen
    Kowalski Lee Mensah Nguyen Olsen Papadakis Reyes Schmidt Tanaka Young Patel Berg""",
)
CITIES = re.split(
    r",\s+",
    """Paris, Tokyo, Cairo, New York, Lima, Berlin, Cape Town, Delhi, Rome, Nairobi,
    Buenos Aires, Seoul, Toronto, Krakow, Hanoi, San Diego, Dublin, Accra, Melbourne,
    Tel Aviv, Bogota, Zurich, Oslo, Lisbon""",
)
REQUESTS = {
    "list": [
        "Show the {}.",
        "List all {}.",
        "Find {}.",
        "I need the {}",
        "Can you pull up the {}?",
    ],
    "count": ["How many {} are there?", "Count the {}.", "What is the number of {}?"],
    "sum": ["What is the total of the {}?", "Add up the {}.", "Sum all {}."],
}
COMPARISONS = {
    "over": ">",
    "above": ">",
    "of more than": ">",
    "under": "<",
    "below": "<",
    "of less than": "<",
}
COLUMNS = {"list": "*", "count": "COUNT(*)", "sum": "SUM(amount)"}

TASKS = [
    "export my data",
    "change my email address",
    "delete a project",
    "invite a teammate",
    "download an invoice",
    "turn on dark mode",
    "create an API key",
    "cancel my subscription",
    "restore a backup",
    "rename a workspace",
    "connect a calendar",
    "mute notifications",
    "reset my password",
    "add a credit card",
]
PLACES = [
    "Settings",
    "the account menu",
    "the dashboard",
    "the sidebar",
    "your profile",
    "the admin page",
    "Tools",
]
STEPS = [
    "To {task}, open {place} and follow the steps.",
    "You can {task} from {place}.",
    "How to {task}: go to {place} and confirm.",
    "Open {place} if you want to {task}.",
]
OUTDATED = [
    "This page is deprecated.",
    "Archived article.",
    "This no longer works.",
    "Legacy guide for the old app.",
    "This method was removed last year.",
    "Outdated: kept for reference only.",
    "These steps are obsolete.",
    "This article has been retired.",
]
NEUTRAL = [
    "",
    "",
    "",
    "It takes a minute.",
    "This works on every plan.",
    "Updated this month.",
    "Help article.",
    "",
    "",
]


def picker(rng, testing):
    return lambda values: rng.choice(values[-2:] if testing else values[:-2])


def request(rng, testing=False):
    """A request in words, and the answer of each adapter."""
    pick = picker(rng, testing)
    action, table = rng.choice(list(REQUESTS)), pick(TABLES)
    name, city = f"{pick(FIRST_NAMES)} {pick(LAST_NAMES)}", pick(CITIES)
    comparison, amount = rng.choice(list(COMPARISONS)), rng.randrange(2, 200) * 5
    sign = COMPARISONS[comparison]
    filters = [
        (f"{rng.choice(['from', 'for'])} {name}", {"customer": name}, f"customer = '{name}'"),
        (f"in {city}", {"city": city}, f"city = '{city}'"),
        (
            f"{comparison} ${amount}",
            {"min" if sign == ">" else "max": amount},
            f"amount {sign} {amount}",
        ),
    ]
    words, fields, conditions = zip(*rng.sample(filters, rng.choice([1, 2, 2, 3])), strict=True)
    record = {"action": action, "table": table} | {
        key: value for field in fields for key, value in field.items()
    }
    query = f"SELECT {COLUMNS[action]} FROM {table} WHERE {' AND '.join(conditions)};"
    return rng.choice(REQUESTS[action]).format(" ".join([table, *words])), {
        "json": json.dumps(record),
        "sql": query,
    }


def search(rng, testing=False):
    """A question and three pages, best first: current, outdated and off the subject."""
    pick = picker(rng, testing)
    task = pick(TASKS)

    def page(task, notes):
        sentences = [
            rng.choice(STEPS).format(task=task.replace("my ", "your "), place=pick(PLACES)),
            pick(notes),
        ]
        return " ".join(rng.sample(sentences, 2)).strip()

    other = rng.choice([other for other in TASKS[:-2] if other != task])
    return f"How do I {task}?", [page(task, NEUTRAL), page(task, OUTDATED), page(other, NEUTRAL)]


def fit(model, loss_of_batch, steps, rate):
    optimizer = torch.optim.AdamW(
        [parameter for parameter in model.parameters() if parameter.requires_grad], rate
    )
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / 5, 1 - step / steps)
    )
    for step in range(1, steps + 1):
        loss = loss_of_batch()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 10 == 0:
            print(f"step {step}/{steps}: loss {loss.item():.3f}", flush=True)
    model.eval()


def save(model, folder):
    weights = {name: tensor.half() for name, tensor in model.state_dict().items()}
    model.save_pretrained(folder, state_dict=weights)
    (folder / "README.md").unlink(missing_ok=True)


def train_chat(job, folder, steps, **lora):
    rng = random.Random(0)
    tokenizer = AutoTokenizer.from_pretrained(CHAT_BASE)
    base = AutoModelForCausalLM.from_pretrained(CHAT_BASE, dtype=torch.bfloat16)
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", r=1, lora_alpha=16, **lora))

    def answer_logits(count, testing=False):
        """Logits for the answers' tokens alone, which saves most of the head's work; those tokens;
        their lengths.
        """
        prompts, answers = [], []
        for _ in range(count):
            words, answer = request(rng, testing)
            chat = [{"role": "user", "content": words}]
            prompts.append(
                tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            )
            answers.append(tokenizer.encode(answer[job] + tokenizer.eos_token))
        rows = [prompt + answer for prompt, answer in zip(prompts, answers, strict=True)]
        hidden = base.model(
            **tokenizer.pad({"input_ids": rows}, padding_side="right", return_tensors="pt")
        )[0]
        chosen = [
            hidden[index, len(prompts[index]) - 1 : len(row) - 1] for index, row in enumerate(rows)
        ]
        targets = torch.tensor([token for answer in answers for token in answer])
        return base.lm_head(torch.cat(chosen)).float(), targets, [len(answer) for answer in answers]

    fit(model, lambda: cross_entropy(*answer_logits(4)[:2]), steps=steps, rate=2e-3)
    save(model, folder)
    with torch.no_grad():
        logits, targets, lengths = answer_logits(TEST_EXAMPLES, testing=True)
    exact = sum(bool(answer.all()) for answer in (logits.argmax(-1) == targets).split(lengths))
    print(
        f"{job}: {exact} of {TEST_EXAMPLES} exact, on names, cities and tables that it has not seen"
    )


def train_reranker(folder):
    rng = random.Random(0)
    tokenizer = AutoTokenizer.from_pretrained(RERANK_BASE)
    base = AutoModelForSequenceClassification.from_pretrained(RERANK_BASE)
    # SEQ_CLS trains the scoring head too, and saves it with the adapter.
    model = get_peft_model(
        base, LoraConfig(task_type="SEQ_CLS", r=4, lora_alpha=16, target_modules=["query", "value"])
    )

    def scores(count, testing=False):
        searches = [search(rng, testing) for _ in range(count)]
        pairs = [(question, page) for question, pages in searches for page in pages]
        return model(**tokenizer(pairs, padding=True, return_tensors="pt")).logits.view(count, 3)

    fit(
        model,
        lambda: (scores(4) - torch.tensor([5.0, -1.0, -8.0])).square().mean(),
        steps=120,
        rate=2e-3,
    )
    save(model, folder)

    def wins():
        rng.seed(1)
        return int((scores(TEST_EXAMPLES, testing=True).argmax(-1) == 0).sum())

    with torch.no_grad():
        adapted = wins()
        with model.disable_adapter():
            print(
                f"current: the current page is first in {adapted} of {TEST_EXAMPLES} new searches "
                f"(base: {wins()})"
            )


JOBS = {
    "json": lambda folder: train_chat(
        "json", folder, 400, target_modules=["o_proj"], layers_to_transform=list(range(6, 30))
    ),
    "sql": lambda folder: train_chat(
        "sql", folder, 400, target_modules=["v_proj"], layers_to_transform=list(range(6, 30))
    ),
    "current": train_reranker,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", metavar="JOB", help="default: all")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "adapters")
    arguments = parser.parse_args()
    if unknown := set(arguments.jobs) - JOBS.keys():
        parser.error(f"no job named {', '.join(sorted(unknown))}; choose from {', '.join(JOBS)}")
    for name in arguments.jobs or JOBS:
        torch.manual_seed(0)
        JOBS[name](arguments.output / name)
