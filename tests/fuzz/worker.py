"""Runs one Python target under atheris: `python -m tests.fuzz.worker TARGET CORPUS [LIBFUZZER OPTION...]`."""

import functools
import os
import sys
from pathlib import Path

import atheris

os.environ["SIDECAR_KERNEL"] = "python"
with atheris.instrument_imports(include=["sidecar"]):
    from tests.fuzz.targets import feed, seeds

program, target, corpus, *options = sys.argv
Path(corpus).mkdir(parents=True, exist_ok=True)
for number, seed in enumerate(seeds(target)):
    Path(corpus, f"seed-{number}").write_bytes(seed)
atheris.Setup([program, corpus, *options], functools.partial(feed, target))
atheris.Fuzz()
