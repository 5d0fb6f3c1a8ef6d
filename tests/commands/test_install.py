"""Installing as a user would, outside the checkout, and doing the demo's job there."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.programs import require

ROOT = Path(__file__).parent.parent.parent
# Optimizing takes minutes, and every other test runs on the optimized kernel. The dependencies are compiled only once.
QUICK_BUILD = {
    "CARGO_PROFILE_RELEASE_OPT_LEVEL": "0",
    "CARGO_PROFILE_RELEASE_LTO": "off",
    "CARGO_TARGET_DIR": str(ROOT / "native/target/install-test"),
}
pytestmark = pytest.mark.timeout(1200)  # one of them compiles the kernel


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def repository(tmp_path):
    """A git repository of the files that are tracked here, as they now stand."""
    git, copy = require("git"), tmp_path / "repository"
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    for name in run(git, "ls-files", "-z", cwd=ROOT).split("\0")[:-1]:
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, copy / name)
    run(git, "init", cwd=copy)
    run(git, "add", ".", cwd=copy)
    run(
        git, "-c", "user.name=test", "-c", "user.email=", "-c", "commit.gpgsign=false", "commit", "-m", "test", cwd=copy
    )
    return copy


def demo_after_installing(requirement, tmp_path, env):
    env = {name: value for name, value in env.items() if name not in ("SIDECAR_KERNEL", "PYTHONPATH")}
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    run(sys.executable, "-m", "pip", "--python", tmp_path / "venv", "install", "--no-compile", requirement, env=env)
    shutil.copytree(ROOT / "examples/demo", tmp_path / "demo")
    output = run(tmp_path / "venv/bin/python", "demo.py", cwd=tmp_path / "demo", env=env)
    assert "shop, after: 17 records" in output
    assert '"log":"GET /cart 200 in 8412 ms"}' in output.partition("shop, after")[2]
    assert '{"route":"/search","status":200,"requests":59}' in output
    return output


@pytest.mark.timeout(900)
def test_a_wheel_built_from_the_sdist_has_the_native_kernel(repository, tmp_path):
    require("cargo")
    run(sys.executable, "-m", "build", cwd=repository, env=os.environ | QUICK_BUILD)
    (wheel,) = (repository / "dist").glob("*.whl")
    assert "(native kernel)" in demo_after_installing(wheel, tmp_path, os.environ)


def test_from_a_git_url_with_no_rust_it_works_and_says_so(repository, tmp_path):
    folders = [folder for folder in os.get_exec_path() if not shutil.which("cargo", path=folder)]
    if not shutil.which("git", path=os.pathsep.join(folders)):
        pytest.skip("cargo is in the same folder as git, so it cannot be hidden")
    env = {**os.environ, "PATH": os.pathsep.join(folders)}
    assert "(python kernel)" in demo_after_installing(f"git+{repository.as_uri()}", tmp_path, env)
    done = subprocess.run([tmp_path / "venv/bin/sidecar", "archive", tmp_path], capture_output=True, text=True)
    assert "dedup-sidecar[archive]" in done.stderr
