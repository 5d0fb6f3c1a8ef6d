# Each target sets up what it needs, in .venv. Programs in .tools/bin, where .ci/run puts them, are found too.
PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(CURDIR)/.tools/bin:$(PATH)
SOURCES := pyproject.toml native/Cargo.toml $(shell find native/src -name '*.rs')
# Each worker takes whole files, so a server that a file's tests share, such as kube-apiserver, starts only once.
PYTEST := $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile
UNIT_TESTS := $(wildcard $(addprefix tests/,options kernel rules wire config engine simulation))
MINIMUM := build/minimum
MINIMUM_TOOLS := hypothesis opentelemetry-proto psutil pytest pytest-asyncio pytest-timeout trustme
MINIMUM_TESTS := tests/options/test_moments.py tests/wire/test_compression.py tests/kernel/test_fingerprints.py \
	tests/commands/test_top.py \
	tests/commands/test_run.py::test_kept_lines_come_out_as_they_went_in_and_the_report_counts_them \
	tests/archive/test_command.py::test_the_summary_has_a_table_the_reasons_and_the_totals \
	tests/net/test_every_protocol.py::test_unix_sockets_in_and_out_with_compression \
	tests/net/inputs/test_process.py::test_grpcurl_works_through_reflection \
	tests/state/test_bucket.py::test_a_listing_keeps_to_its_prefix \
	tests/state/test_replicas.py::test_a_store_that_does_not_know_hello_is_still_used
VERSION := $(shell sed -n 's/^__version__ = "\(.*\)"/\1/p' sidecar/__init__.py)
IMAGE ?= dedup-sidecar
BUILD ?= docker build
# Prints one of the lists in pyproject.toml, a requirement on each line.
LIST = $(BIN)/python -c 'import tomllib; print(*tomllib.load(open("pyproject.toml", "rb"))$(1), sep="\n")'
LOCK = $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --generate-hashes --custom-compile-command 'make lock' $(ARGS)

.PHONY: demo demo-web test test-unit test-minimum lint bench chaos e2e fuzz docs protos lock image wheels chart

demo: .venv/installed
	@echo "Starting a server, and sending it the logs in examples/demo."
	@$(BIN)/python examples/demo/demo.py

demo-web: .venv/installed
	@$(BIN)/python examples/demo/demo.py --web

test: .venv/installed-dev
	$(PYTEST) $(ARGS)

# The quick tests that open no sockets, with fewer random cases, for use while editing.
test-unit: .venv/installed-dev
	SIMULATION_SEEDS=2 KERNEL_EFFORT=0.15 $(PYTEST) -m 'not slow' $(UNIT_TESTS) $(ARGS)

# A few tests across the product, with each dependency at the lowest version that pyproject.toml allows.
test-minimum: | $(BIN)/python
	$(BIN)/pip install --quiet uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(MINIMUM)
	$(BIN)/uv pip compile --quiet --python $(MINIMUM) --resolution lowest-direct --no-deps pyproject.toml \
		--extra archive --extra s3 --extra valkey > $(MINIMUM)/pins.txt
	$(BIN)/uv pip install --quiet --python $(MINIMUM) --requirements $(MINIMUM)/pins.txt $(MINIMUM_TOOLS)
	PYTHONPATH=$(CURDIR) $(MINIMUM)/bin/pytest $(MINIMUM_TESTS) $(ARGS)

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

e2e: .venv/installed-dev
	$(BIN)/python -m tests.e2e $(ARGS)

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
	$(LOCK) pyproject.toml --extra s3 --extra valkey --extra web -o requirements/server.txt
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
	@CARGO=false $(BIN)/pip install --quiet --editable '.[web]'
	@touch $@

.venv/installed-dev: $(SOURCES) | $(BIN)/python
	@echo "Installing the development tools into .venv and, if Rust is installed, compiling the kernel. This can take minutes."
	@$(BIN)/pip install --quiet --editable '.[dev]'
	@touch $@ .venv/installed
