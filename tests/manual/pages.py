"""The README and docs/, and a shell in which to type their commands."""

import collections
import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

from tests.support.programs import free_port
from tests.support.shippers import moved

ROOT = Path(__file__).parents[2]
PAGES = [page.relative_to(ROOT).as_posix() for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")))]
_DONE = "the block has ended"


def sections(page):
    """The text under each second-level heading."""
    return dict(re.findall(r"(?ms)^## (.*?)\n(.*?)(?=^## |\Z)", (ROOT / page).read_text()))


def blocks(page, language, section=None):
    text = sections(page)[section] if section else (ROOT / page).read_text()
    return [textwrap.dedent(block) for block in re.findall(rf"(?ms)^ *```{language}\n(.*?)^ *```", text)]


class Shell:
    """One bash, in a copy of the examples. Every port, in those and in what is typed, is moved to a free one."""

    def __init__(self, folder):
        self.folder, self.ports = folder, collections.defaultdict(free_port)
        shutil.copytree(ROOT / "examples", folder / "examples")
        for file in [*folder.glob("examples/**/*.yaml"), *folder.glob("examples/**/*.conf")]:
            file.write_text(moved(file.read_text(), self.ports))
        (folder / ".venv/bin").mkdir(parents=True)
        (folder / ".venv/bin/activate").touch()  # this environment is on PATH already
        path = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
        self._bash = subprocess.Popen(
            ["bash", "-o", "pipefail"],
            cwd=folder,
            env={**os.environ, "PATH": path, "SIDECAR_ADMIN": f"127.0.0.1:{self.ports[9464]}"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self.type("""set -E; trap 'echo "exit status $?, from the manual: $BASH_COMMAND"' ERR""")

    def type(self, block):
        """Every command must succeed. Returns what they printed."""
        self._bash.stdin.write(f"{{\n{moved(block, self.ports)}\n}} < /dev/null\necho '{_DONE}'\n")
        self._bash.stdin.flush()
        output = ""
        while not output.endswith(f"{_DONE}\n"):
            line = self._bash.stdout.readline()
            assert line, output
            output += line
        assert "from the manual" not in output and "Traceback" not in output, output
        return output.removesuffix(f"{_DONE}\n")

    def close(self):
        """Ends the shell, and what it left in the background."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._bash.pid, signal.SIGKILL)
        self._bash.communicate()
