PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint slow gpu

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench,check,dev,eval,gateway,postgres,ray,s3]'
	touch $@ .venv/demo-installed

# The demo needs no extra, and no developer's tool.
.venv/demo-installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

demo: .venv/demo-installed
	$(BIN)/python examples/demo.py

# Tests start many processes, and each would compile the source again where PYTHONDONTWRITEBYTECODE is set.
test: lint
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

slow: install
	$(BIN)/pytest -m slow

gpu: install
	$(BIN)/pytest -m gpu
