import inspect
import subprocess
import sys
from pathlib import Path

from sidecar.kernel import python


def parameters(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


def test_kernels_offer_the_same_names_and_parameters(native):
    assert sorted(native.__all__) == sorted(python.__all__)
    for name in python.__all__:
        ours, theirs = getattr(native, name), getattr(python, name)
        assert parameters(ours) == parameters(theirs), name
        for method, function in inspect.getmembers(theirs, inspect.isfunction):
            assert method.startswith("_") or parameters(getattr(ours, method)) == parameters(function), method


def test_the_stub_describes_the_native_kernel(native):
    command = [sys.executable, "-m", "mypy.stubtest", "--mypy-config-file", "pyproject.toml", native.__name__]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout
