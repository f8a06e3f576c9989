"""Fixtures for tiny mixtures of experts and their adapters."""

import functools

import pytest

from tests.support.expert_forms import FORMS
from tests.support.families import save_base
from tests.support.tiny import byte_tokenizer


@pytest.fixture(scope="session")
def moe(tmp_path_factory):
    """The folder of a tiny model, by its family."""

    @functools.cache
    def build(family):
        folder = save_base(family, "generate", tmp_path_factory.mktemp(family))
        byte_tokenizer().save_pretrained(folder)
        return folder

    return build


@pytest.fixture(scope="session")
def trained(moe, tmp_path_factory):
    """An adapter for it, by the family and the form."""

    @functools.cache
    def build(family, form):
        return FORMS[form](
            moe(family), tmp_path_factory.mktemp(form) / form, seed=list(FORMS).index(form)
        )

    return build
