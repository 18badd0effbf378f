PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint gpu gpu-bundle

demo: .venv/installed
	$(BIN)/secure-dbfed train --dp-epsilon 8

test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -m "not slow" -n 2 --dist loadfile

test-slow: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -m slow -n 2 --dist loadfile

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Everything that needs a GPU. UTKFACE is the folder of that data set.
gpu: .venv/installed-dev
	PYTHON=$(BIN)/python benchmarks/offline_gpu.sh check "$(UTKFACE)"

# What `benchmarks/offline_gpu.sh run` needs on a GPU machine without a network.
gpu-bundle: .venv/installed-dev
	benchmarks/offline_gpu.sh pack "$(UTKFACE)"

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable ".[dev]"
	touch $@ .venv/installed
