# Both commands set up .venv on first use. `make test TORCH=torch==2.11.0` picks a PyTorch release,
# and `make test VENV=path` uses another environment.
PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch
BIN := $(VENV)/bin
FOR_DEMO := $(VENV)/.fusedops-$(subst =,-,$(TORCH))
FOR_TESTS := $(FOR_DEMO)-dev

.PHONY: demo test

demo: $(FOR_DEMO)
	$(BIN)/python examples/train_gpt.py

test: $(FOR_TESTS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(shell find csrc -name '*.cu*')
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -rs -n auto --maxprocesses 8 --dist worksteal

$(FOR_DEMO): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install "$(TORCH)" numpy -e .
	touch $@

$(FOR_TESTS): $(FOR_DEMO)
	$(BIN)/python -m pip install "$(TORCH)" -e ".[dev]"
	touch $@
