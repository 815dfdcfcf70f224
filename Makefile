PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo install test lint

demo: .venv/product
	$(BIN)/stridewise train recipes/demo.toml
	$(BIN)/stridewise report runs/demo

install: .venv/everything

test: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal -q

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/product: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable .
	touch $@

.venv/everything: pyproject.toml constraints.txt | $(BIN)/python
	$(PIP) --editable ".[babyai,hub,tensorboard,wandb,dev]"
	touch $@ .venv/product
