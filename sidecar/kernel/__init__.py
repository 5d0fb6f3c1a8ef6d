"""The per-record loops. `python` defines their behaviour, and `_native` does the same faster, in Rust.

`SIDECAR_KERNEL=python|native` forces one. Otherwise the native one is used if it was built.
"""

# ruff: noqa: F403

import importlib
import importlib.util
import os
from typing import TYPE_CHECKING

from sidecar.errors import ConfigError


def _choose() -> str:
    built = importlib.util.find_spec("sidecar.kernel._native") is not None
    wanted = os.environ.get("SIDECAR_KERNEL") or ("native" if built else "python")
    if wanted not in ("python", "native"):
        raise ConfigError(f'SIDECAR_KERNEL is "{wanted}"; it must be "python" or "native"')
    if wanted == "native" and not built:
        raise ConfigError("SIDECAR_KERNEL is native, but that kernel was not built; install Rust, then reinstall")
    return wanted


NAME = _choose()

if TYPE_CHECKING or NAME == "python":
    from sidecar.kernel.python import *
else:
    from sidecar.kernel._native import *
