import json
import logging
import os
import shutil
import subprocess

import pytest

from manylora.errors import AdapterError, ConfigError, NotFoundError, SourceError
from manylora.sources import fetch_adapter, fetch_model, identify, read_adapter
from tests.support.folders import adapter_contents, write, write_adapter

MODULES = json.dumps(
    [{"path": ""}, {"path": "1_Pooling"}, {"path": "2_Dense"}, {"path": "3_Normalize"}]
)


def digest(folder):
    return identify("name", folder).digest


def test_a_single_adapter_in_a_subfolder_is_found_and_logged(tmp_path, caplog):
    write_adapter(tmp_path / "run" / "checkpoint-500")
    write_adapter(tmp_path / ".ipynb_checkpoints")
    (tmp_path / "latest").symlink_to("run/checkpoint-500")
    with caplog.at_level(logging.INFO):
        assert fetch_adapter(tmp_path) == tmp_path / "run" / "checkpoint-500"
    assert "run/checkpoint-500" in caplog.text


def test_the_final_save_wins_over_its_checkpoints(tmp_path):
    write_adapter(tmp_path / "checkpoint-500")
    assert fetch_adapter(write_adapter(tmp_path)) == tmp_path


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "is empty"),
        ({"config.json": "{}", "model.safetensors": "x"}, "full model.*before merging"),
        (
            {"adapter_model.safetensors": "x"},
            "adapter_model.safetensors but no adapter_config.json",
        ),
        (
            {"adapter_config.json": "{}", "training_args.bin": "x"},
            "no adapter_model.safetensors.*training_args.bin",
        ),
        ({"adapter_config.json": "{}", "adapters.safetensors": "x"}, "mlx-lm"),
        (adapter_contents() | {"modules.json": "[{},]"}, "modules.json is not a valid JSON list"),
        ({"lora.gguf": "x"}, "lora.gguf is not in PEFT's format"),
        ({"logs/events": "x"}, "nor has any folder below"),
        ({"adapter.zip": "x"}, "holds adapter.zip.*unpacked"),
        (
            adapter_contents(prefix="checkpoint-1000/")
            | adapter_contents(prefix="checkpoint-900/"),
            "2 adapters.*checkpoint-900, checkpoint-1000",
        ),
        (
            adapter_contents(prefix="0_T/") | {"modules.json": '[{"path": "0_T"}]'},
            "lose its pooling",
        ),
    ],
)
def test_a_folder_without_one_adapter_is_refused_with_its_cause(tmp_path, files, cause):
    with pytest.raises(AdapterError, match=cause):
        fetch_adapter(write(tmp_path, files))


def test_a_long_list_of_checkpoints_keeps_both_ends(tmp_path):
    for step in range(1, 41):
        write_adapter(tmp_path / f"checkpoint-{step}")
    with pytest.raises(
        AdapterError, match=r"40 adapters.*checkpoint-1, .*28 more.*checkpoint-40\."
    ):
        fetch_adapter(tmp_path)


@pytest.mark.parametrize(
    "spec", ["", "/no/such/folder", "./missing", "~/no-such-adapter", "a\0b", "a/b/../../c"]
)
def test_a_missing_path_is_not_found(spec):
    with pytest.raises(NotFoundError, match="no folder"):
        fetch_adapter(spec)


def test_a_file_is_not_a_folder(tmp_path):
    with pytest.raises(SourceError, match="folder that holds it"):
        fetch_adapter(write_adapter(tmp_path) / "adapter_model.safetensors")


def test_an_adapter_given_as_the_base_gets_the_right_command(tmp_path):
    write_adapter(
        tmp_path, extras={"adapter_config.json": '{"base_model_name_or_path": "org/base"}'}
    )
    with pytest.raises(ConfigError, match="manylora serve org/base --lora-modules"):
        fetch_model(tmp_path)


def test_a_local_model_needs_only_its_config(tmp_path):
    assert fetch_model(write(tmp_path, {"config.json": "{}"})) == tmp_path


@pytest.mark.skipif(not shutil.which("sha256sum"), reason="needs coreutils")
def test_the_digest_can_be_reproduced_with_sha256sum(tmp_path):
    command = "sha256sum adapter_config.json adapter_model.safetensors | sha256sum"
    printed = subprocess.check_output(command, shell=True, cwd=write_adapter(tmp_path), text=True)
    assert digest(tmp_path) == printed.split()[0]


@pytest.mark.parametrize(
    "name",
    [
        "adapter_config.json",
        "adapter_model.safetensors",
        "tokenizer.json",
        "tokenizer.model",
        "tokenizer_config.json",
        "added_tokens.json",
        "chat_template.jinja",
        "additional_chat_templates/tools.jinja",
        "generation_config.json",
        "config.json",
        "config_sentence_transformers.json",
        "sentence_bert_config.json",
        "1_Pooling/config.json",
        "2_Dense/model.safetensors",
        "new_embeddings.safetensors",
    ],
)
def test_each_file_that_affects_output_is_digested_and_read(tmp_path, name):
    write_adapter(tmp_path, extras={"modules.json": MODULES, name: '{"id2label": {"0": "ham"}}'})
    before = digest(tmp_path)
    write(tmp_path, {name: '{"id2label": {"0": "jam"}}'})
    assert digest(tmp_path) != before
    assert read_adapter(identify("a", tmp_path))[name] == b'{"id2label": {"0": "jam"}}'


def test_the_path_and_leftovers_do_not_change_the_digest(tmp_path):
    leftovers = [
        "README.md",
        "optimizer.pt",
        "training_args.bin",
        "trainer_state.json",
        "adapter_model.bin",
    ]
    leftovers += [
        "model.safetensors",
        "merged/tokenizer.json",
        "1_Pooling/config.json",
        "._adapter_config.json",
    ]
    busy = write_adapter(
        tmp_path / "busy", extras=dict.fromkeys(leftovers, "x") | {"config.json": '{"n_layer": 2}'}
    )
    assert digest(busy) == digest(write_adapter(tmp_path / "bare"))
    assert set(read_adapter(identify("a", busy))) == set(adapter_contents())


def test_modules_cannot_name_files_outside_the_folder(tmp_path):
    write(tmp_path, {"secret/config.json": "{}"})
    modules = json.dumps(
        [{"path": "../secret"}, {"path": str(tmp_path / "secret")}, {"path": 3}, None]
    )
    folder = write_adapter(tmp_path / "a", extras={"modules.json": modules})
    assert set(read_adapter(identify("a", folder))) == {*adapter_contents(), "modules.json"}


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: write_adapter(folder, "WEIGHTS"),
        lambda folder: write(folder, {"chat_template.jinja": "new"}),
        lambda folder: (folder / "adapter_model.safetensors").unlink(),
        shutil.rmtree,
    ],
)
def test_files_that_changed_or_vanished_are_never_read(tmp_path, damage):
    ref = identify("sql", write_adapter(tmp_path / "a"))
    damage(tmp_path / "a")
    with pytest.raises(AdapterError, match=r"'sql'.*changed since it was loaded.*load_inplace"):
        read_adapter(ref)


def test_repointing_a_link_leaves_the_old_version_readable(tmp_path):
    link = tmp_path / "current"
    link.symlink_to(write_adapter(tmp_path / "v1", "one"))
    ref = identify("a", fetch_adapter(link))
    link.unlink()
    link.symlink_to(write_adapter(tmp_path / "v2", "two"))
    assert read_adapter(ref)["adapter_model.safetensors"] == b"one"


def test_an_oversized_adapter_is_refused(tmp_path):
    with pytest.raises(AdapterError, match=r"1,002 bytes.*--max-adapter-bytes"):
        identify("a", write_adapter(tmp_path, "x" * 1000), max_bytes=1000)


def test_a_pipe_or_a_dead_link_is_refused_without_hanging(tmp_path):
    os.mkfifo(write_adapter(tmp_path / "pipe") / "config.json")
    os.mkfifo(tmp_path / "pipe" / "vocab.txt")
    with pytest.raises(AdapterError, match="not a regular file"):
        identify("a", tmp_path / "pipe")
    (write_adapter(tmp_path / "link") / "tokenizer.json").symlink_to("gone")
    with pytest.raises(SourceError, match=r"tokenizer\.json"):
        identify("a", tmp_path / "link")
