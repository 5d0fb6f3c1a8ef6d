# Each target sets up what it needs, in .venv. Programs in .tools/bin, where .ci/run puts them, are found too.
PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(CURDIR)/.tools/bin:$(PATH)
SOURCES := pyproject.toml native/Cargo.toml $(shell find native/src -name '*.rs')

.PHONY: demo test lint bench chaos fuzz docs protos

demo: .venv/installed
	@$(BIN)/python examples/demo/demo.py

test: .venv/installed-dev
	$(BIN)/pytest $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	cargo fmt --manifest-path native/Cargo.toml --check
	cargo fmt --manifest-path native/fuzz/Cargo.toml --check
	cargo clippy --manifest-path native/Cargo.toml --locked --all-targets --all-features -- -D warnings
	cargo clippy --manifest-path native/fuzz/Cargo.toml --locked -- -D warnings

bench: .venv/installed-dev
	$(BIN)/python -m bench $(ARGS)

chaos: .venv/installed-dev
	$(BIN)/python -m tests.chaos $(ARGS)

fuzz: .venv/installed-dev
	$(BIN)/pip install --quiet atheris
	$(BIN)/python -m tests.fuzz $(ARGS)

docs: .venv/installed-dev
	$(BIN)/python -m sidecar.config.reference

protos: .venv/installed-dev
	$(BIN)/python -m grpc_tools.protoc -Iprotos --python_out=. --pyi_out=. protos/sidecar/*/*.proto
	$(BIN)/python -m grpc_tools.protoc -Iprotos --grpc_python_out=. protos/sidecar/v1/*.proto

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else "Python 3.11 or newer is needed; try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

.venv/installed: $(SOURCES) | $(BIN)/python
	$(BIN)/pip install --quiet --editable .
	@touch $@

.venv/installed-dev: $(SOURCES) | $(BIN)/python
	$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ .venv/installed
