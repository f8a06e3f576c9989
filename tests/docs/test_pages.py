"""Checks the manual against itself and against the code, without running its examples."""

import functools
import re
import tomllib

import pytest
import yaml

from manylora.models.loading.families import _BY_MODEL_TYPE
from manylora.models.loading.towers import _TOWERS
from tests.docs import flags, pages

each_page = pytest.mark.parametrize("page", pages.PAGES, ids=pages.page_name)
each_internals_page = pytest.mark.parametrize(
    "page", sorted((pages.DOCS / "internals").glob("*.md")), ids=pages.page_name
)
SOURCE = pages.ROOT / "src/manylora"


def test_the_reference_of_flags_is_current():
    message = "docs/reference/cli.md is stale. Run: python -m tests.docs.flags"
    assert pages.read(flags.PAGE) == flags.render(), message


def test_the_reference_of_models_names_every_family_and_tower():
    page = pages.read(pages.DOCS / "reference/models.md")
    for heading, table in ("Families", _BY_MODEL_TYPE), ("Vision towers", _TOWERS):
        rows = re.findall(r"^\|.*", page.split(f"## {heading}")[1].split("\n## ")[0], re.M)
        named = set(re.findall(r"`([a-z][\w-]+)`", "".join(rows)))
        # Kimi's config names DeepSeek's architecture.
        assert named - set(table) <= {"model_type", "forward", "kimi_k2"}
        assert {re.sub("_(text|moe)$", "", name) for name in set(table) - named} - named == set()


@each_page
def test_every_link_leads_to_a_file_and_a_heading(page):
    broken = []
    for link in pages.links(page):
        if "://" in link:
            continue
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in pages.anchors(target)):
            broken.append(link)
    assert broken == []


def test_the_index_links_every_page():
    index = pages.DOCS / "README.md"
    linked = {pages.DOCS / link.partition("#")[0] for link in pages.links(index)}
    assert set(pages.MANUAL) - linked == {index}


def test_pages_that_other_files_name_exist():
    missing = []
    for folder in "src", "tests", "examples", "benchmarks", "deploy":
        for file in (pages.ROOT / folder).rglob("*"):
            if file.suffix in (".py", ".yaml"):
                named = re.findall(r"(?<![\w/])docs/[\w/-]+\.md", pages.read(file))
                missing += [(file, name) for name in named if not (pages.ROOT / name).exists()]
    assert missing == []


@each_page
def test_every_example_parses(page):
    for block in pages.blocks(page):
        if block.language == "python":
            compile(block.code, str(page), "exec")
        elif block.language == "yaml":
            yaml.safe_load(block.code)
        elif block.language == "toml":
            tomllib.loads(block.code)
        elif block.language == "sh":
            for command in pages.shell_commands(block.code):
                arguments = pages.manylora_arguments(command)
                if arguments:
                    flags.parser_of(arguments[0]).parse_args(arguments[1:])
        else:
            assert block.language in ("text", "dockerfile")


@pytest.mark.parametrize("page", pages.MANUAL, ids=pages.page_name)
def test_every_flag_in_the_prose_exists(page):
    known = {"--config", "--no-"}
    for _, parser in flags.all_parsers():
        known.update(parser._option_string_actions)
    named = {re.split("[ ,]", span)[0] for span in pages.code_spans(page) if span.startswith("--")}
    assert named - known == set()


@each_page
def test_nothing_is_installed_from_an_index_by_the_projects_name(page):
    assert not re.search(r"pip install ['\"]?manylora", pages.read(page))


@each_internals_page
def test_the_internals_name_paths_that_exist(page):
    paths = [span for span in pages.code_spans(page) if re.fullmatch(r"\w[\w/]*(\.py|/)", span)]
    missing = [
        path for path in paths if not (SOURCE / path).exists() and not (pages.ROOT / path).exists()
    ]
    assert paths
    assert missing == []


@each_internals_page
def test_the_internals_name_classes_and_functions_that_exist(page):
    """`Class.member` must be found in a file that defines that class, and a lone name anywhere."""
    missing = []
    for span in pages.code_spans(page):
        if span.endswith(".py") or not re.fullmatch(r"\w+(\.\w+)?", span):
            continue
        owner, _, name = span.rpartition(".")
        texts = _source_texts()
        if owner[:1].isupper():
            texts = [text for text in texts if re.search(rf"^class {owner}\b", text, re.M)]
        if not any(name in text and re.search(rf"\b{name}\b", text) for text in texts):
            missing.append(span)
    assert missing == []


@functools.cache
def _source_texts():
    files = [*SOURCE.rglob("*.py"), *(pages.ROOT / "tests/support").glob("*.py")]
    return [pages.read(file) for file in files]
