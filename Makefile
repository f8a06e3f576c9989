PYTHON ?= python3
CONDA ?= micromamba
BIN := .venv/bin
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
APT := $(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq

.PHONY: install demo test lint postgres chromium monitoring slow gpu

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[bench,check,dev,eval,gateway,otel,postgres,ray,s3]'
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

# The registry's tests start a PostgreSQL of their own, from these programs.
postgres:
	command -v initdb || ls /usr/lib/postgresql/*/bin/initdb || { $(APT) postgresql; }

# Without it, the console's tests are skipped.
chromium:
	command -v chromium || command -v chromium-browser || command -v google-chrome || { $(APT) chromium; }

# Prometheus with promtool, and a viewer of traces that has the OpenTelemetry Collector's receiver.
monitoring: install
	command -v prometheus && command -v promtool || { $(APT) --no-install-recommends prometheus; }
	test -x .venv/otel/bin/otel-tui || $(CONDA) create -y -q -p .venv/otel -c conda-forge otel-tui tmux

slow: install postgres chromium monitoring
	PATH="$$PATH:$(CURDIR)/.venv/otel/bin" $(BIN)/pytest -m slow

gpu: install
	$(BIN)/pytest -m gpu
