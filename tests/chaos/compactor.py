"""Runs `sidecar compact` again and again beside the server, and kills it at one of its steps."""

import collections
import json
import os
import random
import tempfile
import threading
import time

from tests.support import forks


class Compactor:
    def __init__(self, folder, seed):
        self._root, self._rng, self._scratch = folder / "retained", random.Random(seed), folder / "scratch"
        self._ending, self._thread = threading.Event(), threading.Thread(target=self._run_and_kill, daemon=True)
        self._kills, self._errors = 0, b""
        self._scratch.mkdir()

    def start(self):
        self._thread.start()

    def stop(self):
        self._ending.set()
        self._thread.join()

    def figures(self):
        """Kills one more run, and lets the last finish. Then no file may be left that would double a row in SQL."""
        self._run(changes=1)
        self._run(changes=None)
        assert not self._errors, self._errors.decode()
        left = [*self._root.rglob("*.zst"), *self._scratch.iterdir()]
        assert not left, f"compact has left {left}"
        manifests = [json.loads(path.read_bytes()) for path in self._root.glob("_compacted/*.json")]
        files = {path.relative_to(self._root).as_posix() for path in self._root.rglob("*.parquet")}
        assert files == {key for each in manifests if each["state"] == "written" for key in each["files"]}
        runs = collections.Counter(
            (server, number)
            for manifest in manifests
            for server, series in manifest["segments"].items()
            for first, last in series
            for number in range(first, last + 1)
        )
        return {"kills_of_compact": self._kills, "compacted_twice": runs.total() - len(runs)}

    def _run_and_kill(self):
        while not self._ending.wait(0.2):
            if list(self._root.glob("*/**/*.zst")):
                self._run(changes=self._rng.randint(1, 5))

    def _run(self, changes):
        """It is killed once it is seen to have stored or deleted something this many times."""
        env, seen = os.environ | {"TMPDIR": str(self._scratch)}, self._state()
        with open(os.devnull, "r+b") as nothing, tempfile.TemporaryFile() as errors:
            process = forks.start(["compact", "--all", "--dir", self._root], env, None, nothing, nothing, errors)
            while changes and process.poll() is None:
                time.sleep(0.002)
                if (now := self._state()) != seen:
                    seen, changes = now, changes - 1
            if changes == 0:
                process.kill()
            process.wait()
            errors.seek(0)
            self._errors += errors.read()
        self._kills += process.returncode < 0

    def _state(self):
        """Each file that is stored starts as a draft at the top, and a manifest changes its own folder."""
        manifests = self._root / "_compacted"
        drafts = [name for name in os.listdir(self._root) if name.endswith((".parquet.tmp", ".json.tmp"))]
        return drafts, manifests.exists() and manifests.stat().st_mtime_ns
