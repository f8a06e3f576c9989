import json
import subprocess
import sys

from manylora import LLM, LoRARequest, SamplingParams
from tests.support.ray_cluster import head_node


def test_the_ray_data_example(tiny_llama, tiny_adapters, tmp_path):
    paths = ["", *map(str, tiny_adapters.values()), str(tmp_path / "missing")]
    rows = [
        {"prompt": f"Question {number}:", "adapter": path} for number in range(3) for path in paths
    ]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    arguments = [
        tiny_llama,
        tmp_path / "in.jsonl",
        tmp_path / "out",
        "--replicas",
        "2",
        "--max-tokens",
        "8",
    ]
    with head_node():
        subprocess.run([sys.executable, "examples/ray/data_batch.py", *arguments], check=True)
    lines = [
        json.loads(line)
        for file in (tmp_path / "out").iterdir()
        for line in file.read_text().splitlines()
    ]
    answers = {(line["prompt"], line["adapter"]): line for line in lines}
    assert len(lines) == len(answers) == len(rows)
    with LLM(tiny_llama) as llm:
        for (prompt, path), line in answers.items():
            if path == paths[-1]:
                assert not line["text"] and "There is no folder" in line["error"]
                continue
            lora = LoRARequest("a", 1, path) if path else None
            [wanted] = llm.generate(
                prompt, SamplingParams(temperature=0, max_tokens=8), lora_request=lora
            )
            assert (line["text"], line["digest"]) == (
                wanted.outputs[0].text,
                wanted.adapter_digest or "",
            )
            assert not path or line["text"] != answers[prompt, ""]["text"]
