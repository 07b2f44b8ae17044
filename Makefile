PYTHON ?= python3
BIN := .venv/bin

.PHONY: install quickstart test gpu format

install: .venv/installed

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

quickstart: install
	$(BIN)/python train.py fit --config configs/quickstart.yaml

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadfile

# Needs a CUDA device. flash2 is tested and timed too if the extra `flash` is installed.
gpu: install
	$(BIN)/python -c 'import torch; print(torch.cuda.get_device_name())'
	$(BIN)/pytest --quiet -m gpu
	$(BIN)/python evaluate.py benchmark --device cuda --suite sweep --lengths 2048,8192

format: install
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
