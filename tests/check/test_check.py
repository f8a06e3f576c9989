import contextlib
import json
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from peft import LoraConfig
from tokenizers import Tokenizer
from tokenizers.models import BPE
from transformers import PreTrainedTokenizerFast

from manylora import LLM, LoRARequest
from manylora.cli import main
from manylora.sources import identify
from tests.support import quantized
from tests.support.adapter_kinds import Kind, build, edit_config, edit_tensors, save_base
from tests.support.check import check
from tests.support.encoders import save_bert, save_embedder_adapter
from tests.support.families import save_trained
from tests.support.server import serve
from tests.support.tiny import perturb, reference_logprobs, reference_model, save_adapter


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("base"), tied=True)


@pytest.fixture(scope="module")
def rslora(base, tmp_path_factory):
    return build("rslora", base, tmp_path_factory.mktemp("adapters") / "sql")


def assert_agrees(report):
    assert report["verdict"] == "ok", report
    assert report["gaps"]["peft"] < 1e-4
    assert report["gaps"]["base"] is None or report["gaps"]["base"] > 0.01


def test_an_alora_is_checked_with_its_invocation(tiny_llama, tmp_path):
    assert_agrees(
        check(
            tiny_llama,
            save_adapter(
                tiny_llama, tmp_path, alora_invocation_tokens=[1, 0], task_type="CAUSAL_LM"
            ),
        )
    )


def test_the_report_for_people(base, rslora, capsys):
    assert (
        main(["check", str(base), str(rslora.folder), "--prompt", "Hello there", "--device", "cpu"])
        == 0
    )
    text = capsys.readouterr().out
    assert "model.layers.[0-1].self_attn.v_proj  LoRA rank 16" in text
    assert identify("sql", rslora.folder).digest in text
    assert "3,072 parameters" in text and "the merged model" in text
    assert text.endswith("OK: the adapter applies, and agrees with PEFT.\n")


@pytest.mark.parametrize(
    ("kind", "note"),
    [
        ("dora-bias", None),
        ("grown-tokens", None),
        ("bom", None),
        ("compiled", "gives the base model's answers"),
        ("compiled-first", "gives the base model's answers"),
        ("fsdp-first", None),
        ("peft-twice", "PEFT itself cannot load"),
        ("prefix-fewer", "gives the base model's answers"),
        ("raw-state-dict", "PEFT itself cannot load"),
        ("new-embeddings", "PEFT itself ignores the new_embeddings"),
        ("head-lora", "Merging changes"),
        ("lora-bias", "cannot merge"),
    ],
)
def test_kinds_agree_and_pefts_own_faults_are_named(base, tmp_path, kind, note):
    report = check(base, build(kind, base, tmp_path / kind).folder)
    assert_agrees(report)
    if note:
        assert any(note in line for line in report["notes"]), report["notes"]
    else:
        assert report["notes"] == [] and report["gaps"]["merged"] < 1e-4


def test_a_refused_adapter_an_untrained_one_and_a_missing_one(base, tmp_path):
    folder = build(Kind(strength=0), base, tmp_path / "zero").folder
    report = check(base, folder)
    assert report["verdict"] == "no_effect" and "changes nothing" in report["warnings"][0]
    edit_config(folder, init_lora_weights="pissa")
    report = check(base, folder)
    assert report["verdict"] == "refused" and "PiSSA" in report["problems"][0]
    report = check(base, tmp_path / "absent")
    assert report["verdict"] == "error" and "absent" in report["summary"]


def test_embedders(tmp_path):
    base = save_bert(tmp_path / "base", "embed")
    assert_agrees(check(base, save_embedder_adapter(base, tmp_path / "own-pooling")))
    save_trained(base, "embed", tmp_path / "bare", 0)
    report = check(base, tmp_path / "bare")
    assert_agrees(report)
    assert report["task"] == "embed" and report["gaps"]["base"] and not report["notes"]


def test_a_cross_encoder_saved_by_sentence_transformers(tmp_path):
    from sentence_transformers import CrossEncoder

    base = save_bert(tmp_path / "base", "classify", num_labels=1)
    model = CrossEncoder(str(base), device="cpu")
    model.add_adapter(LoraConfig(task_type="SEQ_CLS", lora_alpha=32))
    perturb(model)
    model.save_pretrained(str(tmp_path / "adapter"), create_model_card=False)
    assert_agrees(check(base, tmp_path / "adapter"))
    with LLM(base, device="cpu") as llm:
        lora = LoRARequest("adapter", 1, str(tmp_path / "adapter"))
        [result] = llm.score("who pays?", "The tenant.", lora_request=lora, use_tqdm=False)
    assert result.outputs.score == pytest.approx(
        model.predict([("who pays?", "The tenant.")])[0], abs=1e-4
    )


def test_a_decoder_as_embedder_and_classifier(base, rslora, tmp_path):
    report = check(base, rslora.folder, "--convert", "embed")
    assert_agrees(report)
    assert "PEFT itself ignores" in report["notes"][0]
    save_trained(base, "classify", tmp_path, 0, labels=3)
    report = check(base, tmp_path, "--convert", "classify")
    assert_agrees(report)
    assert len(report["labels"]) == 3 and report["gaps"]["base"] is None


@pytest.mark.slow
def test_cross_encoder_here_and_on_a_server(tmp_path):
    base = save_bert(tmp_path / "base", "classify", num_labels=1)
    for seed, name in enumerate(["legal", "retail"]):
        save_trained(base, "classify", tmp_path / name, seed)
    assert_agrees(
        check(base, tmp_path / "legal", "--query", "who pays?", "--prompt", "The tenant pays.")
    )
    with serve(base, "--device", "cpu", "--adapter-source", tmp_path, api_key="secret") as server:
        remote = [base, tmp_path / "legal", "--url", server.url + "/v1", "--dtype", "float32"]
        assert "--api-key" in check(*remote)["summary"]
        remote += ["--api-key", "secret"]
        assert_agrees(check(*remote))
        report = check(*remote, "--model", "retail")
        assert report["verdict"] == "differs" and "other files" in report["notes"][0]
        assert "other files" in report["summary"]
        report = check(*remote, "--model", base)
        assert report["verdict"] == "ignored" and "base model" in report["notes"][0]
        assert "--model" in check(*remote, "--model", "unknown")["summary"]


@pytest.mark.parametrize(("task", "head"), [("embed", {}), ("classify", {"num_labels": 3})])
@pytest.mark.slow
def test_embeddings_and_classes_on_a_server(tmp_path, task, head):
    base = save_bert(tmp_path / "base", task, **head)
    save_trained(base, task, tmp_path / "legal", 0)
    earlier = shutil.copytree(tmp_path / "legal", tmp_path / "earlier")
    edit_tensors(earlier, lambda tensors: {key: tensor * 0.99 for key, tensor in tensors.items()})
    with serve(base, "--device", "cpu", "--adapter-source", tmp_path) as server:
        remote = [base, tmp_path / "legal", "--url", server.url]
        assert_agrees(
            check(
                *remote, "--prompt", "The tenant pays.", "--prompt", "longer than the model " * 20
            )
        )
        assert check(*remote, "--model", base)["verdict"] == "ignored"
        report = check(*remote, "--model", "earlier")
        assert report["gaps"]["peft"] < report["tolerance"]
        assert report["verdict"] == "differs" and "other files" in report["summary"]


@contextlib.contextmanager
def other_server(model):
    """Answers /v1/completions from a transformers model, with no token ids or header of ours."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["prompt"]
            logprobs = model and {
                "token_logprobs": [None, *reference_logprobs(model, [*prompt, 5]).tolist()]
            }
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"text": "", "logprobs": logprobs}]}).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_verdicts_on_another_server(base, rslora):
    without_rslora = reference_model(base, rslora.folder)
    for module in without_rslora.modules():
        if hasattr(module, "scale_layer"):
            module.scale_layer(1 / 4)
    served = {
        "ok": reference_model(base, rslora.folder).to(torch.bfloat16),
        "ignored": reference_model(base),
        "differs": without_rslora,
        "error": None,
    }
    for verdict, model in served.items():
        with other_server(model) as url:
            assert check(base, rslora.folder, "--url", url)["verdict"] == verdict


def test_a_server_that_is_not_running(base, rslora):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        assert "cannot be reached" in check(base, rslora.folder, "--url", url)["summary"]


@pytest.mark.parametrize("method", ["bitsandbytes", "int4"])
def test_a_base_that_is_quantized_as_it_loads(base, rslora, method):
    report = check(base, rslora.folder, "--quantization", method)
    assert_agrees(report)
    assert f"{method} weights" in report["notes"][0]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 0.001), ("bfloat16", 0.3)])
def test_fp8_has_room_for_rounded_activations(base, rslora, dtype, tolerance):
    report = check(base, rslora.folder, "--quantization", "fp8", "--dtype", dtype)
    assert (report["verdict"], report["tolerance"]) == ("ok", tolerance)


def test_a_quantized_checkpoint(tmp_path):
    shutil.copytree(quantized.CHECKPOINTS / "gptq-desc-act", folder := tmp_path / "base")
    letters = Tokenizer(
        BPE({letter: index for index, letter in enumerate("abcdefghijklmnopqrstuvwxyz ")}, [])
    )
    PreTrainedTokenizerFast(tokenizer_object=letters).save_pretrained(folder)
    adapter = quantized.save_adapter(tmp_path / "adapter", use_dora=True)
    assert_agrees(check(folder, adapter, "--prompt", "the tenant pays"))
