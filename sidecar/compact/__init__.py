"""`sidecar compact`, which turns retained segments into Parquet. The server never imports it.

`hours` has the order of the steps for one hour, `sorter` sorts its rows on disk, and `partitions` writes and checks the
files. `sidecar.state.retained` has their format, since `recall` reads them.
"""
