import pytest

from manylora import cli


def complaint(capsys, line):
    with pytest.raises(SystemExit, match="2"):
        cli.main(line.split())
    return capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        ("serve m --lora-module a=b", "--lora-modules for --lora-module"),
        ("serve m --max_modle_len=9", "--max-model-len for --max-modle-len"),
        ("serve m --prot 1", "--port for --prot"),
        ("serve m -port 1", "--port for -port"),
        ("serve m --tensor 2", "--tensor-parallel-size for --tensor"),
        ("route --replicas http://a", "--replica for --replicas"),
        ("pull m --no-wieghts", "--no-weights for --no-wieghts"),
        ("adapters list --jsno", "--json for --jsno"),
    ],
)
def test_a_misspelt_flag_gets_a_suggestion(capsys, line, meant):
    assert f"Did you mean {meant}?" in complaint(capsys, line)


def test_so_does_a_key_of_a_config_file_but_not_a_word_like_no_flag(capsys, tmp_path):
    (tmp_path / "c.yaml").write_text("adaptor_source: x\nzzzz: 1\n")
    text = complaint(capsys, f"serve m --config {tmp_path}/c.yaml")
    assert "Did you mean --adapter-source" in text
    assert "--zzzz" in text and text.count("Did you mean") == 1
