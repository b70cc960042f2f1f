PYTHON ?= python3
VENV ?= .venv
OLDEST_PYTHON ?= python3.10
NEWEST_PYTHON ?= python3.13
BIN := $(VENV)/bin

.PHONY: setup demo test test-long test-device test-packaging lint series matrix benchmark gpu ecosystem

# these tests fork, which a process cannot do once it has used CUDA. `make gpu` runs those for a GPU
test test-long test-device test-packaging series: export CUDA_VISIBLE_DEVICES =
matrix-%: export CUDA_VISIBLE_DEVICES =

$(VENV)/installed: requirements-dev.txt release.json
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install -q -r requirements-dev.txt
	$(BIN)/python -m pip install -q --no-deps litdata==0.2.76
	$(BIN)/python -m pip install -q --no-warn-conflicts -e .
	touch $@

setup: $(VENV)/installed
	$(BIN)/python tools/fork.py assemble
	$(BIN)/python -m compileall -q build/tree/src

demo: setup
	$(BIN)/python examples/five_reports.py --stock "$$($(BIN)/python benchmarks/stock.py)"
	$(BIN)/python examples/out_of_memory.py --stock "$$($(BIN)/python benchmarks/stock.py)"
	$(BIN)/python examples/finetune.py

test: setup
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m "not long and not packaging"

test-long: setup
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m long

# it is built against the installed torch, whose headers need C++20
build/sim/device.so: TORCH = $(shell $(BIN)/python -c "import torch; print(torch.__path__[0])")
build/sim/device.so: tests/sim/device.cpp $(VENV)/installed
	mkdir -p $(@D)
	$(CXX) -std=c++20 -shared -fPIC -isystem $(TORCH)/include $< -o $@ -L$(TORCH)/lib -lc10 -ltorch_cpu

test-device: setup build/sim/device.so
	TEST_DEVICE=sim $(BIN)/python -m pytest -q -n 2 --dist worksteal -m device tests

test-packaging: setup
	$(BIN)/python -m pytest -q -n 2 --dist worksteal -m packaging tools/tests

# mypy reads our modules where they lie in the whole package
lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/docformatter --check --config pyproject.toml src tests/tests_pytorch
	$(BIN)/mypy tools/*.py $(addprefix build/tree/,$(shell find src -name '*.py'))

series: setup
	$(BIN)/python tools/fork.py prove

# torchdata comes without its requirements, which could bring a newer torch
build/oldest/installed: requirements-oldest.txt
	$(OLDEST_PYTHON) -m venv build/oldest
	build/oldest/bin/pip install -q -r requirements-oldest.txt PyYAML 'fsspec[http]' tqdm requests
	build/oldest/bin/pip install -q --no-deps torchdata==0.11.0
	touch $@

build/newest/installed:
	$(NEWEST_PYTHON) -m venv build/newest
	build/newest/bin/pip install -q torch torchmetrics torchdata lightning-utilities PyYAML 'fsspec[http]' tqdm \
		pytest pytest-timeout pytest-xdist hypothesis matplotlib 'rich<15' 'jsonargparse[signatures]==4.46.0'
	touch $@

# the oldest torch on which the search works for sharded models
build/middle/installed:
	$(PYTHON) -m venv build/middle
	build/middle/bin/pip install -q torch==2.6.0 numpy torchmetrics torchdata lightning-utilities PyYAML fsspec tqdm \
		pytest pytest-timeout pytest-xdist hypothesis 'rich<15'
	touch $@

MATRIX_TESTS = tests tools/tests/test_differential.py
matrix-middle: MATRIX_TESTS = $(shell find tests -name '*_on_shards.py' -o -name '*_under_ddp.py' -o -name '*_on_ranks.py')

matrix-%: build/%/installed
	build/$*/bin/python tools/fork.py assemble
	PYTHONPATH=$(CURDIR)/build/tree/src build/$*/bin/python -m pytest -q -n 2 $(MATRIX_TESTS)

matrix: matrix-oldest matrix-middle matrix-newest

build/ecosystem/installed: ecosystem/requirements.txt
	$(PYTHON) -m venv build/ecosystem
	build/ecosystem/bin/pip install -q -r ecosystem/requirements.txt
	touch $@

ecosystem: build/ecosystem/installed
	CUDA_VISIBLE_DEVICES= build/ecosystem/bin/python ecosystem/compare.py

# installs and downloads nothing: see CONTRIBUTING.md
gpu: TEST_DEVICE ?= cuda
gpu:
	$(PYTHON) tools/fork.py assemble
	TEST_DEVICE=$(TEST_DEVICE) PYTHONPATH=$(CURDIR)/build/tree/src $(PYTHON) -m pytest -q --tb=short tests/tests_pytorch/devices

benchmark: setup
	$(BIN)/python benchmarks/overhead.py
	$(BIN)/python benchmarks/micro_batches.py
	$(BIN)/python benchmarks/step_check.py
	$(BIN)/python benchmarks/whole_batches.py
	$(BIN)/python benchmarks/buckets.py
	$(BIN)/python benchmarks/sharded.py
	$(BIN)/python benchmarks/learning_rate.py
	$(BIN)/python benchmarks/search.py
