"""Whether the optional libraries are installed."""

import importlib.util

NEEDS_PYARROW = "needs the archive extra: pip install 'dedup-sidecar[archive]'"


def has_pyarrow() -> bool:
    return all(map(importlib.util.find_spec, ("pyarrow", "numpy")))
