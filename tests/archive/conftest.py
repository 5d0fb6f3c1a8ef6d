import os

import pytest

from tests.archive.archives import CHANNEL


@pytest.fixture
def channel(tmp_path):
    return tmp_path / CHANNEL


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """Syncing cannot be seen short of a power cut. Its order is tested in a process of its own, with the kills."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.delattr(os, "posix_fadvise", raising=False)
