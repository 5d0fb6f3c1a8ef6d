# The default target is the server. `--target archive` adds pyarrow and numpy, for the commands that use Parquet.
# Each stage copies only the files that it reads, so a change to the source rebuilds no dependency.
ARG PYTHON_VERSION=3.11
ARG RUST_VERSION=1.95

FROM docker.io/library/rust:${RUST_VERSION}-slim-bookworm AS kernel
# The kernel uses Python's stable ABI, so it compiles without a Python.
ENV PYO3_NO_PYTHON=1 PYO3_BUILD_EXTENSION_MODULE=1
WORKDIR /native
COPY native/Cargo.toml native/Cargo.lock ./
# An empty library compiles the dependencies alone. It is cleaned away, or cargo would take it for newer than the source.
RUN mkdir src && touch src/lib.rs && cargo build --release --locked && cargo clean --release --package sidecar-kernel
COPY native/src src
RUN cargo build --release --frozen

FROM docker.io/library/python:${PYTHON_VERSION}-slim-bookworm AS dependencies
ENV PIP_NO_CACHE_DIR=1 PIP_ONLY_BINARY=:all:
COPY requirements/server.txt /requirements/
RUN python -m venv --without-pip /opt/sidecar \
    && pip --python /opt/sidecar/bin/python install --require-hashes -r /requirements/server.txt

FROM dependencies AS archive-dependencies
COPY requirements/archive.txt /requirements/
RUN pip --python /opt/sidecar/bin/python install --root /layer --require-hashes -r /requirements/archive.txt

FROM dependencies AS package
COPY requirements/build.txt /requirements/
RUN python -m venv /opt/build && /opt/build/bin/pip install --require-hashes -r /requirements/build.txt
WORKDIR /src
COPY LICENSE README.md pyproject.toml ./
COPY native/Cargo.toml native/
COPY sidecar sidecar
# This stage has no Rust, so the wheel has no kernel, and the one from the first stage is put beside it.
RUN /opt/build/bin/pip wheel --no-deps --no-build-isolation --wheel-dir /wheel . \
    && pip --python /opt/sidecar/bin/python install --root /layer --no-deps --no-index /wheel/*.whl
COPY --from=kernel /native/target/release/libsidecar_kernel.so /
RUN cd /layer/opt/sidecar/lib/python*/site-packages/sidecar/kernel && cp /libsidecar_kernel.so _native.abi3.so

FROM docker.io/library/python:${PYTHON_VERSION}-slim-bookworm AS base
LABEL org.opencontainers.image.title=dedup-sidecar org.opencontainers.image.licenses=Apache-2.0
# The base image has no bytecode for the standard library, and the user cannot store any, so each start would compile it.
RUN python -m compileall -q -x '/(site-packages|tests?)/' "$(python -c 'import sysconfig; print(sysconfig.get_path("stdlib"))')"
# The default state folder goes here. As a volume it is writable on a read-only root, and takes this folder's owner.
RUN install -d -o 65532 -g 65532 /var/lib/sidecar
VOLUME /var/lib/sidecar
COPY --from=dependencies /opt/sidecar /opt/sidecar
ENV PATH=/opt/sidecar/bin:$PATH SIDECAR_KERNEL=native XDG_STATE_HOME=/var/lib/sidecar
USER 65532:65532
EXPOSE 4327 4328 6001 9464 24225 50051
ENTRYPOINT ["sidecar"]

# In both images our package is on top, so a node that has an older build unpacks only that.
FROM base AS archive
COPY --from=archive-dependencies /layer/opt/sidecar /opt/sidecar
COPY --from=package /layer/opt/sidecar /opt/sidecar
CMD ["archive", "--help"]

FROM base AS server
COPY --from=package /layer/opt/sidecar /opt/sidecar
# This fails if the Rust kernel does not load, since SIDECAR_KERNEL demands it.
RUN sidecar --version
CMD ["serve"]
