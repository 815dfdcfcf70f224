PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo gpu install test lint

demo: .venv/product
	$(BIN)/stridewise train recipes/demo.toml
	$(BIN)/stridewise report runs/demo

install: .venv/everything

test: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal -q

gpu: install
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'error: torch finds no CUDA device')"
	$(BIN)/pytest -q -k "cuda or vllm"
	$(BIN)/python benchmarks/step.py --model $(MODEL) --steps 5 --tokens 512 --trl-micro-batch 8 32
	$(BIN)/python benchmarks/memory.py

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
