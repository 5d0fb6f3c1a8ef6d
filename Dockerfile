ARG PYTHON_VERSION=3.11
ARG RUST_VERSION=1.95

FROM rust:${RUST_VERSION}-slim-bookworm AS rust

FROM python:${PYTHON_VERSION}-slim-bookworm AS build
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev
COPY --from=rust /usr/local/rustup /usr/local/rustup
COPY --from=rust /usr/local/cargo /usr/local/cargo
ENV RUSTUP_HOME=/usr/local/rustup CARGO_HOME=/usr/local/cargo PATH=/usr/local/cargo/bin:$PATH
WORKDIR /src
COPY . .
RUN python -m venv --without-pip /opt/sidecar \
    && pip --python /opt/sidecar/bin/python install --no-cache-dir '.[archive,s3,valkey]'

FROM python:${PYTHON_VERSION}-slim-bookworm
LABEL org.opencontainers.image.title=dedup-sidecar org.opencontainers.image.licenses=Apache-2.0
COPY --from=build /opt/sidecar /opt/sidecar
# A new Docker volume takes this folder's owner.
RUN install -d -o 65532 -g 65532 /var/lib/sidecar
ENV PATH=/opt/sidecar/bin:$PATH SIDECAR_KERNEL=native
USER 65532:65532
# pip carries on without the Rust kernel if that does not compile. This does not, since SIDECAR_KERNEL demands it.
RUN sidecar --version
EXPOSE 4327 4328 6001 9464 24225 50051
ENTRYPOINT ["sidecar"]
CMD ["serve"]
