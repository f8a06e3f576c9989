"""Batch inference with Ray Data, where each row names its own adapter.

    python data_batch.py Qwen/Qwen3-0.6B prompts.jsonl answers/ --replicas 2

It joins the running Ray cluster, or the one in RAY_ADDRESS. Each line of the input is
{"prompt": "...", "adapter": "a folder, a Hub id or an s3:// URL"}; an adapter of "" means the base.
The output adds the text and the adapter's digest, or else the reason why that adapter was refused.
"""

import argparse

import ray

from manylora import LLM, LoRARequest, SamplingParams
from manylora.errors import ManyloraError


class Answerer:
    """One long-lived engine for each of Ray's actors."""

    def __init__(self, model, max_tokens):
        self.llm = LLM(model)
        self.params = SamplingParams(temperature=0, max_tokens=max_tokens)

    def __call__(self, batch):
        loras, refusals = {"": None}, {}
        for path in set(batch["adapter"]) - {""}:
            try:
                self.llm.llm_engine.add_lora(lora := LoRARequest(path, 1, path))
                loras[path] = lora
            except ManyloraError as error:
                refusals[path] = str(error)
        rows = [
            (prompt, loras[path])
            for prompt, path in zip(batch["prompt"], batch["adapter"], strict=True)
            if path in loras
        ]
        prompts, requests = [prompt for prompt, _ in rows], [lora for _, lora in rows]
        answers = iter(
            self.llm.generate(prompts, self.params, lora_request=requests, use_tqdm=False)
        )
        outputs = [next(answers) if path in loras else None for path in batch["adapter"]]
        return batch | {
            "text": [output.outputs[0].text if output else "" for output in outputs],
            "digest": [(output and output.adapter_digest) or "" for output in outputs],
            "error": [refusals.get(path, "") for path in batch["adapter"]],
        }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("input", help="JSON lines")
    parser.add_argument("output", help="a folder for JSON lines")
    parser.add_argument("--replicas", type=int, default=1)
    parser.add_argument("--max-tokens", type=int, default=128)
    args = parser.parse_args()

    ray.init("auto")
    # Sorted, so that a batch holds few adapters and each adapter goes to few replicas.
    rows = ray.data.read_json(args.input, lines=True).sort("adapter")
    rows.map_batches(
        Answerer,
        fn_constructor_args=(args.model, args.max_tokens),
        compute=ray.data.ActorPoolStrategy(size=args.replicas),
        batch_size=1024,
        num_cpus=0,  # leaves the CPUs to the tasks that read and write
        num_gpus=1 if ray.cluster_resources().get("GPU") else 0,
    ).write_json(args.output)


if __name__ == "__main__":
    main()
