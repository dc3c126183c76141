PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint

demo: .venv/base
	$(BIN)/foveal demo

test: .venv/dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

.venv/base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	touch $@

.venv/dev: .venv/base
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
