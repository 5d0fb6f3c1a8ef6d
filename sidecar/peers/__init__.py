"""The messages of other programs, generated from `protos/sidecar/peers` by `make protos`."""
