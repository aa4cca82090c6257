# The real axolotl, ms-swift and LLaMA-Factory, each in an environment of its own, on conda-forge's CPU builds of torch.
FRAMEWORKS := axolotl ms-swift llamafactory
FRAMEWORK_ENVS := $(FRAMEWORKS:%=.venv-%/.installed)

FRAMEWORK_TORCH := 'pytorch=2.13.0=cpu_generic*'
# LLaMA-Factory imports torchaudio, which has no CPU build for a later torch.
.venv-llamafactory/.installed: FRAMEWORK_TORCH := 'pytorch=2.10.0=cpu_generic*' 'torchaudio=2.10.0=cpu*'

.PHONY: test-frameworks

test-frameworks: $(VENV)/.developing $(FRAMEWORK_ENVS)
	$(BIN)/pytest --numprocesses 2 -m extended tests/frameworks

# onsave is installed after the framework, as users do.
$(FRAMEWORK_ENVS): .venv-%/.installed: configs/frameworks/%.txt pyproject.toml callbacks/onsave.pth | $(BIN)/uv
	test -d $(@D) || micromamba create --quiet --yes --no-pyc --prefix "$(CURDIR)/$(@D)" --channel conda-forge python=3.12 $(FRAMEWORK_TORCH)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --excludes configs/frameworks/excludes.txt --requirement $<
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python --excludes configs/frameworks/excludes.txt --reinstall-package onsave --editable .
	touch $@
