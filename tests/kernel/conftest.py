from types import ModuleType

import pytest

from sidecar.kernel import python


@pytest.fixture(scope="session")
def native() -> ModuleType:
    return pytest.importorskip("sidecar.kernel._native", reason="the native kernel is not built")


@pytest.fixture(scope="session", params=["python", "native"])
def kernel(request: pytest.FixtureRequest) -> ModuleType:
    return python if request.param == "python" else request.getfixturevalue("native")
