PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
NEWEST := $(VENV)/newest
KERNEL_TESTS := tests/fused tests/layer tests/hf
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test test-gpu test-newest lint

demo: $(VENV)/with-kernels
	$(BIN)/moeconf validate configs/deepseek-v3.yaml
	$(BIN)/moeconf run configs/tiny.yaml

test: $(VENV)/with-dev $(VENV)/with-megatron $(VENV)/with-hydra $(VENV)/with-verl \
		$(if $(shell command -v npm),tests/schema/node_modules)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile

test-gpu: $(VENV)/with-dev $(VENV)/with-megatron
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch finds no GPU")'
	$(BIN)/python -m pytest -m 'gpu or triton' $(KERNEL_TESTS) tests/megatron_experts

# Without constraints.txt, and upgraded every time, so that it has what pip gives a new user.
test-newest:
	$(PYTHON) -m venv $(NEWEST)
	$(NEWEST)/bin/python -m pip install --quiet --upgrade --upgrade-strategy eager --editable '.[dev]'
	OMP_NUM_THREADS=1 $(NEWEST)/bin/python -m pytest $(KERNEL_TESTS)

lint: $(VENV)/with-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/with-kernels $(VENV)/with-dev: $(VENV)/with-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --constraint constraints.txt --editable '.[$*]'
	touch $@

# The tests ask the real Megatron. Its wheel declares Python 3.12 on Linux, but what they use of
# it is plain Python.
$(VENV)/with-megatron: | $(VENV)/with-dev
	$(INSTALL) --no-deps --only-binary=:all: --ignore-requires-python \
		--python-version 3.12 --platform manylinux_2_28_x86_64 \
		--target "$$($(BIN)/python -c 'import site; print(site.getsitepackages()[0])')" \
		megatron-core==0.20.1
	touch $@

# Hydra needs an older OmegaConf than the other tests use. See scripts/real_hydra.py.
$(VENV)/with-hydra: | $(BIN)/python
	$(INSTALL) --upgrade --target $(VENV)/hydra hydra-core==1.3.8
	touch $@

# Only its configs and their classes are read, to compare them with the generated table.
$(VENV)/with-verl: | $(BIN)/python
	$(INSTALL) --upgrade --no-deps --only-binary=:all: --ignore-requires-python \
		--target $(VENV)/verl verl==0.9.1
	touch $@

tests/schema/node_modules: tests/schema/package-lock.json
	npm ci --prefix tests/schema --no-audit --no-fund
	touch $@
