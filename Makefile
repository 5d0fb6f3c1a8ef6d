# Each target sets up what it needs, in .venv. Programs in .tools/bin, where .ci/run puts them, are found too.
PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(CURDIR)/.tools/bin:$(PATH)
SOURCES := pyproject.toml native/Cargo.toml $(shell find native/src -name '*.rs')
# Each worker takes whole files, so a server that a file's tests share, such as kube-apiserver, starts only once.
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile
UNIT_TESTS := $(wildcard $(addprefix tests/,options kernel rules wire config engine simulation))
VERSION := $(shell sed -n 's/^__version__ = "\(.*\)"/\1/p' sidecar/__init__.py)
IMAGE ?= dedup-sidecar
BUILD ?= docker build
# Prints one of the lists in pyproject.toml, a requirement on each line.
LIST = $(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))$(1), sep="\n")'
LOCK = $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --generate-hashes --custom-compile-command 'make lock' $(ARGS)

.PHONY: demo test test-unit lint bench chaos fuzz docs protos lock image wheels chart

demo: .venv/installed
	@echo "Starting a server, and sending it the logs in examples/demo."
	@$(BIN)/python examples/demo/demo.py

test: .venv/installed-dev
	$(PYTEST) $(ARGS)

# The quick tests that open no sockets, with fewer random cases, for use while editing.
test-unit: .venv/installed-dev
	SIMULATION_SEEDS=6 KERNEL_EXAMPLES=25 $(PYTEST) -m 'not slow' $(UNIT_TESTS) $(ARGS)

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

# Pins what the image installs. A pin moves only if pyproject.toml demands it, or with ARGS=--upgrade.
lock: | $(BIN)/python
	$(BIN)/pip install --quiet uv
	$(LOCK) pyproject.toml --extra s3 --extra valkey -o requirements/server.txt
	$(call LIST,["project"]["optional-dependencies"]["archive"]) | $(LOCK) - -o requirements/archive.txt
	$(call LIST,["build-system"]["requires"]) | $(LOCK) - -o requirements/build.txt

image:
	$(BUILD) --tag $(IMAGE):$(VERSION) .
	$(BUILD) --tag $(IMAGE):$(VERSION)-archive --target archive .

# The source package, and from it a Linux wheel for this processor. auditwheel fails if the kernel did not compile.
wheels: | $(BIN)/python
	$(BIN)/pip install --quiet build auditwheel patchelf
	rm -rf build/release
	$(BIN)/python -m build --outdir build/release
	$(BIN)/auditwheel repair --wheel-dir dist build/release/*.whl
	mv build/release/*.tar.gz dist/

chart:
	helm lint helm/dedup-sidecar
	helm package helm/dedup-sidecar --destination dist

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else "Python 3.11 or newer is needed; try make PYTHON=python3.12")'
	@echo "Creating a Python environment in .venv."
	@$(PYTHON) -m venv .venv

# The demo runs on the Python kernel. With CARGO=false the optional Rust build fails at once, and pip goes on without it.
.venv/installed: pyproject.toml | $(BIN)/python
	@echo "Installing the sidecar and its Python dependencies into .venv. The demo needs no Rust build."
	@CARGO=false $(BIN)/pip install --quiet --editable .
	@touch $@

.venv/installed-dev: $(SOURCES) | $(BIN)/python
	@echo "Installing the development tools into .venv and, if Rust is installed, compiling the kernel. This can take minutes."
	@$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ .venv/installed
