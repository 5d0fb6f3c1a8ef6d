import pytest

from tests.manual.pages import Shell


@pytest.fixture
def shell(tmp_path):
    started = Shell(tmp_path)
    yield started
    started.close()
