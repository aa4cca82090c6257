PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Through pip and first, so that a CPU build that pip knows of is not replaced by gigabytes of CUDA.
TORCH := torch==2.13.0
PINS := --constraint configs/requirements.txt
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode
RESOLVE := $(BIN)/uv pip compile --quiet --python $(BIN)/python --python-platform x86_64-manylinux_2_34

.PHONY: install scoring demo test test-scoring quick lint perf test-oldest

install: $(VENV)/.installed

# The environments of the reasoning benchmarks. vLLM brings its own torch, with gigabytes of CUDA.
scoring: .venv-lighteval/.installed .venv-vllm/.installed

# One thread for training leaves a core to the benchmarks.
demo: install
	rm -rf runs/demo
	OMP_NUM_THREADS=1 HF_UPDATE_DOWNLOAD_COUNTS=0 $(BIN)/trl sft --config recipes/demo.yaml
	$(BIN)/onsave report runs/demo --html runs/demo/report.html

# Three processes also on two cores, because many tests wait for a cluster.
test: $(VENV)/.developing .venv-lighteval/.installed
	$(BIN)/pytest --numprocesses 3 --dist loadfile

# The long tests of benchmarks, and whether the environments for GPUs resolve, which needs only the packages' metadata.
test-scoring: $(VENV)/.developing .venv-lighteval/.installed .venv-vllm-parser/.installed
	$(RESOLVE) configs/vllm.txt > /dev/null
	$(RESOLVE) configs/lighteval.txt > /dev/null
	$(RESOLVE) $(PINS) --extra trl --extra lm-eval pyproject.toml > /dev/null
	$(BIN)/pytest --numprocesses 2 -m extended tests/benchmarks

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

.venv-vllm/.installed: configs/vllm.txt | $(BIN)/uv
	$(PYTHON) -m venv .venv-vllm
	$(INSTALL) --python .venv-vllm/bin/python --requirement $<
	touch $@

.venv-vllm-parser/.installed: configs/vllm.txt configs/vllm-parser.txt | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target $(@D) --no-deps $(addprefix --requirement ,$^)
	touch $@
