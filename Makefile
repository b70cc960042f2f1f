PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: setup demo test lint series benchmark

$(VENV)/installed: requirements-dev.txt release.json
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -r requirements-dev.txt
	$(BIN)/python -m pip install -q --no-deps litdata==0.2.76
	$(BIN)/python -m pip install -q --no-warn-conflicts -e .
	touch $@

setup: $(VENV)/installed
	$(BIN)/python tools/fork.py assemble

demo: setup
	$(BIN)/python examples/finetune.py

test: setup
	$(BIN)/python -m pytest -q -n 2

# mypy reads our modules where they lie in the whole package
lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy tools/*.py $(addprefix build/tree/,$(shell find src -name '*.py'))

series: setup
	$(BIN)/python tools/fork.py prove

benchmark: setup
	$(BIN)/python -m pip install -q transformers accelerate
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/search.py
