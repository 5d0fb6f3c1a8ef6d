"""`python -m tests.archive.killer TEMPLATE OUT [FLAGS]`: kill the command before each of its file-system steps.

Copy N of TEMPLATE, in OUT, is left as a run that was killed just before step N left it. The last copy is of the run
that finished, and the steps of that run are printed.
"""

import itertools
import json
import os
import shutil
import signal
import sys
from contextlib import redirect_stdout
from pathlib import Path

import sidecar.archive.report  # noqa: F401 (imported once, and not by every fork)
from sidecar.archive import workers
from sidecar.cli.archive import command
from tests.archive.archives import process_all_here

CHANGES = {"os.link", "os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.chmod", "os.chown", "fcntl.flock"}


def run_until(fatal_step, root, flags):
    steps = []

    def step(name, subject=""):
        if len(steps) == fatal_step:
            os.kill(os.getpid(), signal.SIGKILL)
        steps.append(f"{name} {os.path.basename(str(subject))}".strip())

    def audit(event, arguments):
        if event in CHANGES:
            step(event.split(".")[1], "" if isinstance(arguments[0], int) else arguments[0])
        elif event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR) and str(root) in str(arguments[0]):
            step("open", arguments[0])

    def fsync(descriptor):
        inode = os.fstat(descriptor).st_ino
        step("fsync", next(path for path in (root, *root.rglob("*")) if path.stat().st_ino == inode))

    with open(os.devnull, "w") as nowhere, redirect_stdout(nowhere):
        os.fsync = fsync
        sys.addaudithook(audit)
        status = command.main([str(root), *flags], standalone_mode=False)
    print(json.dumps(steps), flush=True)
    os._exit(status)


def main(template, out, *flags):
    sys.dont_write_bytecode = True
    workers.process_all = process_all_here
    for fatal_step in itertools.count():
        root = Path(shutil.copytree(template, Path(out, str(fatal_step))))
        if (child := os.fork()) == 0:
            run_until(fatal_step, root, flags)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status != -signal.SIGKILL:
            return status


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
