PYTHON ?= python3
BIN := .venv/bin
OLDEST := build/oldest

.PHONY: demo test lint test-oldest

demo: .venv/base
	$(BIN)/foveal demo

test: .venv/dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# With each dependency at its lower bound. `make test-oldest TESTS=tests/workflows` runs a part.
test-oldest:
	$(PYTHON) -m venv --clear $(OLDEST)
	$(OLDEST)/bin/pip install -q uv
	$(OLDEST)/bin/uv pip compile -q -p $(OLDEST) --resolution lowest-direct --extra export --extra sam \
		pyproject.toml -o $(OLDEST)/requirements.txt
	$(OLDEST)/bin/uv pip install -q -p $(OLDEST) -r $(OLDEST)/requirements.txt -e ".[dev]"
	OMP_NUM_THREADS=1 $(OLDEST)/bin/pytest -q $(TESTS)

.venv/base: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	touch $@

.venv/dev: .venv/base
	$(BIN)/pip install -q -e ".[dev]"
	touch $@
