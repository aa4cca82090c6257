PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Through pip and first, so that a CPU build that pip knows of is not replaced by gigabytes of CUDA.
TORCH := torch==2.13.0
PINS := --constraint configs/requirements.txt
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode

.PHONY: install demo test quick lint perf test-oldest

install: $(VENV)/.installed

# One thread for training leaves a core to the benchmarks.
demo: install
	rm -rf runs/demo
	OMP_NUM_THREADS=1 HF_UPDATE_DOWNLOAD_COUNTS=0 $(BIN)/trl sft --config recipes/demo.yaml
	$(BIN)/onsave report runs/demo --html runs/demo/report.html

test: $(VENV)/.developing .venv-lighteval/.installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile

quick: $(VENV)/.developing
	$(BIN)/pytest --numprocesses 2 --dist loadfile --quiet -m "not slow"

lint: $(VENV)/.developing
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

perf: $(VENV)/.developing
	$(BIN)/python -m perf $(PARTS)

test-oldest:
	$(MAKE) test VENV=.venv-oldest PINS="--resolution lowest-direct"

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH) uv

$(VENV)/.installed: pyproject.toml configs/requirements.txt callbacks/onsave.pth | $(BIN)/uv
	$(INSTALL) --python $(BIN)/python $(PINS) --reinstall-package onsave --editable ".[trl,lm-eval]"
	touch $@

$(VENV)/.developing: $(VENV)/.installed
	$(INSTALL) --python $(BIN)/python $(PINS) --editable ".[trl,lm-eval,ray]" --group dev
	touch $@

.venv-lighteval/.installed: configs/lighteval.txt | $(BIN)/uv
	$(PYTHON) -m venv .venv-lighteval
	.venv-lighteval/bin/pip install --quiet $(TORCH)
	$(INSTALL) --python .venv-lighteval/bin/python --requirement $<
	touch $@
