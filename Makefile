PYTHON ?= python3
BIN := .venv/bin
FROM ?= wheel
PINNED := --constraint constraints.txt
PIP := $(BIN)/python -m pip install --quiet $(PINNED)
PYTEST := $(BIN)/pytest --numprocesses=2 --dist=loadfile

# The tests start hundreds of processes, each of which would compile the whole source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test test-slow lint package stress

install: .venv/.with-extras

demo: .venv/.installed
	$(BIN)/tensorrelay run search

test: .venv/.with-extras
	$(PYTEST) -m 'not gpu and not slow' $(ARGS)

test-slow: .venv/.with-extras
	$(PYTEST) -m 'not gpu and slow' $(ARGS)

lint: .venv/.with-extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# FROM=git has pip install the last commit instead, and WITH=python3.13 tries another Python.
package: .venv/.with-extras
	folder=$$(mktemp -d) && trap 'rm -rf "$$folder"' EXIT && \
	tests/package/install.sh "$$folder" $(FROM) $(WITH) && \
	TENSORRELAY_TEST_INSTALLED=$$folder $(BIN)/pytest --numprocesses=2 tests/package/installed.py $(ARGS)

stress: .venv/.with-extras
	$(BIN)/python -m tests.stress $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable .
	touch $@

.venv/.with-extras: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) uv
	$(BIN)/uv --quiet --system-certs pip install --python .venv $(PINNED) --editable '.[dev,bench,cluster]'
	touch .venv/.installed $@
