"""The messages of the gRPC API, generated from `protos/sidecar/v1` by `make protos`."""
