import os

import pytest

from sidecar.archive import workers
from tests.archive.archives import CHANNEL, process_all_here


@pytest.fixture
def channel(tmp_path):
    return tmp_path / CHANNEL


@pytest.fixture
def real_workers():
    """Asking for this is asking not to have `in_process`."""


@pytest.fixture(autouse=True)
def in_process(request, monkeypatch):
    if "real_workers" not in request.fixturenames:
        monkeypatch.setattr(workers, "process_all", process_all_here)


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """Syncing cannot be seen short of a power cut. Its order is tested in a process of its own, with the kills."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
    monkeypatch.delattr(os, "posix_fadvise", raising=False)
