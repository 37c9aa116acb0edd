# Every target installs what it needs into .venv, at the versions that were tested.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest

.PHONY: quickstart test test-compiled test-processes test-install test-gpu test-all lint

quickstart: .venv/installed
	$(BIN)/rlreason fit --config configs/quickstart.yaml \
		--trainer.default_root_dir runs/quickstart-$$(date +%Y%m%d-%H%M%S) $(ARGS)

test: .venv/installed
	$(PYTEST) -n 2 $(ARGS)

test-compiled: .venv/installed
	$(PYTEST) -n 2 -m compiled $(ARGS)

test-processes: .venv/installed
	$(PYTEST) -m multiprocess $(ARGS)

test-install: .venv/installed
	$(PYTEST) -m install $(ARGS)

test-gpu: .venv/installed
	HF_HUB_OFFLINE=1 $(BIN)/pytest -m gpu -rs $(ARGS)

test-all: lint test test-compiled test-processes test-install test-vllm

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy rlreason callbacks

.venv/installed: pyproject.toml requirements/pinned.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint requirements/pinned.txt --editable '.[dev,gym,lora,report,tasks,vision]'
	touch $@

include vllm.mk
