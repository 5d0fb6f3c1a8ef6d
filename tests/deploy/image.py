"""A stand-in for the image: this Python and this package, where any user can read them and none but root can write."""

import os
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path

import sidecar


def _link(source, target):
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _mirror(source, target, *left_out):
    """Hard links get round a closed folder above `source`, such as /root, and change nobody's permissions."""
    ignore = shutil.ignore_patterns(*left_out)
    return shutil.copytree(source, target, ignore=ignore, copy_function=_link, ignore_dangling_symlinks=True)


def _is_open(path):
    return all(folder.stat().st_mode & 0o001 for folder in [path, *path.parents])


def build(folder):
    """Returns the environment in which `sidecar` is on PATH."""
    home, python = Path(sys.base_prefix).resolve(), Path(sys.executable).resolve()
    packages, environment = Path(sysconfig.get_path("purelib")).resolve(), {}
    if not _is_open(home):
        _mirror(home / "lib", folder / "python/lib", "site-packages", "test", "*.a", "*.opt-?.pyc")
        _link(python, python := folder / "python/python")
        environment = {"PYTHONHOME": str(folder / "python"), "LD_LIBRARY_PATH": str(folder / "python/lib")}
    if not _is_open(packages):
        packages = _mirror(packages, folder / "packages", "mypy*", "duckdb*")
    _mirror(Path(sidecar.__file__).parent, folder / "product/sidecar")
    (folder / "bin").mkdir()
    (folder / "bin/sidecar").write_text(f'#!/bin/sh\nexec {shlex.quote(str(python))} -S -m sidecar "$@"\n')
    (folder / "bin/sidecar").chmod(0o755)
    return environment | {"PATH": f"{folder}/bin:/usr/bin:/bin", "PYTHONPATH": f"{folder}/product:{packages}"}
