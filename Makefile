PYTHON ?= python3
BIN := .venv/bin

# pip's arguments for another build of torch, such as TORCH='torch==2.11.0 --index-url URL'
TORCH ?=
PINS := .venv/constraints.txt

.PHONY: install flash quickstart lint test test-quick test-oldest gpu format other-torch

install: .venv/installed

# A torch that is already there stays, with the Triton that came with it.
.venv/installed: pyproject.toml constraints.txt $(if $(TORCH),other-torch)
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(if $(TORCH),$(BIN)/pip uninstall --quiet --yes torch triton && $(BIN)/pip install --quiet $(TORCH))
	$(BIN)/pip show --quiet torch 2>/dev/null || $(BIN)/pip install --quiet --constraint constraints.txt torch
	grep -vE '^(torch|triton)==' constraints.txt > $(PINS)
	$(BIN)/pip show --quiet triton 2>/dev/null || grep '^triton==' constraints.txt >> $(PINS)
	$(BIN)/pip install --quiet --constraint $(PINS) --editable '.[dev]'
	touch $@

# flash-attn builds against the installed torch, and needs the nvcc of that torch's CUDA.
flash: install
	$(BIN)/pip install --quiet setuptools wheel packaging ninja
	$(BIN)/pip install --no-build-isolation 'flash-attn>=2.8,<3'

quickstart: install
	$(BIN)/python train.py fit --config configs/quickstart.yaml

PYTEST := pytest --quiet --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache

test: lint
	$(BIN)/mypy
	$(BIN)/$(PYTEST)

test-quick: lint
	$(BIN)/$(PYTEST) -m 'not hub' $(shell grep -v '^#' tests/quick.txt)

# Each "name>=version" of pyproject.toml becomes "name==version".
test-oldest:
	$(PYTHON) -m venv .venv-oldest
	sed -nE '/^dependencies/,/^dev/p' pyproject.toml | grep -oE '"[a-z][^"]*>=[0-9.]+' \
		| sed -E 's/"//; s/\[.*\]//; s/>=/==/' > .venv-oldest/oldest.txt
	.venv-oldest/bin/pip install --quiet --constraint .venv-oldest/oldest.txt --editable '.[dev]'
	.venv-oldest/bin/$(PYTEST)

# Needs a CUDA device, and downloads nothing. Each piece can be run alone. flash2 is tested and
# timed too after `make flash`.
GPU_PIECES := gpu-sdpa gpu-triton gpu-flash2 gpu-sweep gpu-targets gpu-models
BENCHMARK := $(BIN)/python evaluate.py benchmark --device cuda
.PHONY: gpu-name $(GPU_PIECES)

gpu: $(GPU_PIECES)
$(GPU_PIECES): gpu-name

gpu-name: install
	$(BIN)/python -c 'import torch; print(torch.cuda.get_device_name())'

gpu-sdpa:
	$(BIN)/pytest --quiet -m gpu -k 'not triton and not flash2'

# Most of its time goes on compiling, which processes share. Each takes 4 GB of the GPU, and one
# up to 17 GB.
GPU_PROCESSES ?= 1
gpu-triton:
	$(BIN)/pytest --quiet -m gpu -k triton --numprocesses $(GPU_PROCESSES)

gpu-flash2:
	$(BIN)/pytest --quiet -m gpu -k flash2

gpu-sweep:
	$(BENCHMARK) --suite sweep --lengths 2048,8192 --out results/$@

gpu-targets:
	$(BENCHMARK) --suite targets --out results/$@

gpu-models:
	$(BENCHMARK) --suite models --prompts 8192,32768 --torus.backend triton --out results/$@

format: install
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
