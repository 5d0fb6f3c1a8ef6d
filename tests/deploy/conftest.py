import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.deploy import image
from tests.deploy.pod import Pod


@pytest.fixture(scope="package")
def open_folder():
    """Unlike pytest's own folders, one that another user can enter."""
    mask = os.umask(0o022)
    with tempfile.TemporaryDirectory(prefix="sidecar-pods-", dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)
    os.umask(mask)


@pytest.fixture(scope="package")
def image_environment(open_folder):
    return image.build(open_folder)


@pytest.fixture
def pod(open_folder, image_environment):
    """Makes a `Pod` of rendered objects."""
    pods = []

    def make(objects, **options):
        folder = Path(tempfile.mkdtemp(dir=open_folder))
        folder.chmod(0o755)
        pods.append(Pod(objects, folder, image_environment, **options))
        return pods[-1]

    yield make
    for each in pods:
        each.kill()


@pytest.fixture
def spawn(tmp_path):
    """Starts a program, with its output in `tmp_path / "output"`."""
    processes = []

    def start(*command, stdin=None):
        with (tmp_path / "output").open("ab") as output:
            processes.append(subprocess.Popen(command, stdin=stdin, stdout=output, stderr=output, cwd=tmp_path))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()
