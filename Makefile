# Each target sets up what it needs. TEXT=file gives the demo your own text, and DATA=folder gives
# the benchmarks theirs.
PYTHON ?= python3
DATA ?= ../shared/data
DEVICE ?= cuda
BIN := .venv/bin

.PHONY: demo test quick lint bench gpu-check test-oldest test-newest test-xla

demo: .venv/.base
	$(BIN)/python scripts/demo.py

test: .venv/.dev
	$(BIN)/pytest -q -n 2 --dist worksteal

quick: .venv/.dev
	$(BIN)/pytest -q -n 2 --dist worksteal -m "not slow and not long" --no-plots

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/.dev
	$(BIN)/python benchmarks/all.py "$(DATA)"

# Writes gpu-check.md. DEVICE=cpu runs the same checks small.
gpu-check: .venv/.dev
	$(BIN)/python -m scripts.gpu_check --device $(DEVICE)

# All but the slow tests, on the oldest releases that pyproject.toml allows together, and on the newest
# of everything. Each gets an environment of its own, of several GB.
test-oldest:
	$(PYTHON) -m venv --clear .venv-oldest
	.venv-oldest/bin/pip install -q uv
	.venv-oldest/bin/uv pip compile -q pyproject.toml --extra all --resolution lowest-direct \
		--python .venv-oldest/bin/python -o .venv-oldest/oldest.txt
	.venv-oldest/bin/uv pip install -q --python .venv-oldest/bin/python -c .venv-oldest/oldest.txt -e '.[dev]'
	.venv-oldest/bin/pip install -q --no-deps --upgrade trl  # for its files of chat templates
	.venv-oldest/bin/pytest -q -n 2 --dist worksteal -m "not slow" --no-plots

test-newest:
	$(PYTHON) -m venv --clear .venv-newest
	.venv-newest/bin/pip install -q --no-compile -e '.[dev]'
	.venv-newest/bin/pytest -q -n 2 --dist worksteal -m "not slow" --no-plots

# torch_xla needs its own torch, so it gets its own environment: about 7 GB.
test-xla: .venv-xla/.installed
	PJRT_DEVICE=CPU .venv-xla/bin/python -m pytest -q tests/devices -m xla

.venv/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/.dev: .venv/.base
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@

.venv-xla/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-xla
	.venv-xla/bin/pip install -q --no-compile -e '.[tpu]' pytest pytest-timeout
	touch $@
