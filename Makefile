PYTHON ?= python3
VENV ?= .venv

# Any supported torch works. With no GPU, this pair is asked for by version, so that a CPU build of
# torch is taken wherever pip can see one. Such a build does not bring its Triton along.
CPU_PINS := torch==2.13.0 triton==3.7.1
PINS := $(if $(shell nvidia-smi -L 2>/dev/null | grep '^GPU')$(wildcard /dev/kfd),,$(CPU_PINS))

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist worksteal

# The tests start a hundred processes, and each would compile the package's source anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-slow lint

run: $(VENV)/.package
	$(BIN)/python examples/fp8_attention.py

test: $(VENV)/.test
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/.test
	$(PYTEST) -m slow

lint: $(VENV)/.test $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo --no-cache

$(VENV)/.package: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) $(PINS) --editable .
	touch $@

$(VENV)/.test $(VENV)/.dev: $(VENV)/.%: $(VENV)/.package
	$(INSTALL) --editable '.[$*]'
	touch $@
