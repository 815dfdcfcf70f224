PYTHON ?= python3
# For `make wheels`: the GPU machine's Python and processor. EXTRA_WHEELS names more libraries.
GPU_PYTHON ?= 3.12
GPU_ARCH ?= x86_64
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

# What a GPU image may lack or have too old, for Stridewise and for TRL. constraints.txt has their versions.
WHEELS := annotated-doc annotated-types antlr4-python3-runtime bitsandbytes cachetools chardet cloudpickle \
	et_xmlfile json5 landlockpy latex2sympy2_extended math-verify openpyxl peft pydantic pydantic_core pytest iniconfig \
	pluggy rich seccompy shellingham typer typing-inspection typing_extensions trl datasets dill fsspec multiprocess xxhash

.PHONY: demo gpu wheels install test test-all lint

demo: .venv/product
	$(BIN)/stridewise train recipes/demo.toml
	$(BIN)/stridewise report runs/demo

install: .venv/everything

test: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal -q -m "not slow"

test-all: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal -q

gpu:
	$(PYTHON) benchmarks/gpu.py $(ARGS)

wheels:
	rm -rf .wheels
	$(PYTHON) -m pip wheel --quiet --no-deps --wheel-dir .wheels .
	$(PYTHON) -m pip download --quiet --no-deps --only-binary :all: --constraint constraints.txt --dest .wheels \
		--python-version $(GPU_PYTHON) --platform manylinux_2_28_$(GPU_ARCH) --platform manylinux2014_$(GPU_ARCH) \
		--platform manylinux_2_24_$(GPU_ARCH) $(WHEELS) $(EXTRA_WHEELS)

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
	$(PIP) --editable ".[agents,babyai,hub,reasoning-gym,tensorboard,wandb,dev]"
	touch $@ .venv/product
