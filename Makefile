PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
EXTRAS ?= cpu,export,ray,dev$(if $(filter Linux-x86_64,$(shell uname -s)-$(shell uname -m)),$(COMMA)rtx)
COMMA := ,
export ORT_DISABLE_TELEMETRY := 1
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

.PHONY: install demo test test-slow test-all lint benchmark

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --editable '.[$(EXTRAS)]'
	touch $@

demo: install
	$(BIN)/rpnkit demo -o demo

test: install
	$(PYTEST) -m 'not slow'

test-slow: install
	$(PYTEST) -m slow

test-all: install
	$(PYTEST)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: install
	$(BIN)/python -m scripts.benchmark
