PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-slow lint gpu

demo: .venv/installed
	$(BIN)/secure-dbfed train --dp-epsilon 8

test: .venv/installed-dev
	$(BIN)/pytest -m "not slow"

test-slow: .venv/installed-dev
	$(BIN)/pytest -m slow

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Everything that needs a GPU. UTKFACE is the folder of that data set.
gpu: .venv/installed-dev
	$(BIN)/pytest -m cuda
	$(BIN)/python benchmarks/speed.py --device cuda
	$(BIN)/python benchmarks/speed.py --device cuda --only steps --models resnet34 \
		--image-size 96 --batch-size 128 --steps 10
	$(BIN)/python benchmarks/paper_table.py --utkface "$(UTKFACE)"

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable ".[dev]"
	touch $@ .venv/installed
