import argparse
import importlib.util
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.fuzz.targets import TARGETS

ROOT = Path(__file__).parents[2]
WORK = ROOT / "build" / "fuzz"
PYTHON = [f"python-{name}" for name in TARGETS]
RUST = sorted(f"rust-{file.stem}" for file in (ROOT / "native" / "fuzz" / "fuzz_targets").glob("*.rs"))
_LIMITS = ["-timeout=25", "-rss_limit_mb=1024", "-max_len=8192", "-print_final_stats=1"]  # a hang; a runaway allocation


def fuzz(target, seconds):
    """True if it ran, and found nothing."""
    language, _, name = target.partition("-")
    if language == "python":
        command, folder = [sys.executable, "-m", "tests.fuzz.worker", name, WORK / target], ROOT
    else:
        command, folder = ["cargo", "+nightly", "fuzz", "run", "--sanitizer", "none", name, "--"], ROOT / "native"
    command += [f"-max_total_time={seconds}", f"-artifact_prefix={WORK / target}-", *_LIMITS]
    log = WORK / f"{target}.log"
    with log.open("wb") as output:
        code = subprocess.run(command, cwd=folder, stdout=output, stderr=output).returncode
    runs = re.search(rb"number_of_executed_units: (\d+)", log.read_bytes())
    passed = code == 0 and runs is not None
    print(f"{target}: {int(runs[1]):,} inputs, nothing found" if passed else f"{target}: FAILED; see {log}", flush=True)
    return passed


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz", description="Fuzz the parsers, Python and Rust.")
    parser.add_argument("prefixes", nargs="*", default=[""], help=f"of the targets: {', '.join(PYTHON + RUST)}")
    parser.add_argument("--seconds", type=int, default=600, help="for each target")
    parser.add_argument("--jobs", type=int, default=1, help="targets at once")
    options = parser.parse_args()
    targets = [target for target in PYTHON + RUST if target.startswith(tuple(options.prefixes))]
    if not targets or min(options.seconds, options.jobs) < 1:
        parser.error("name a target that exists, and give it at least one second and one job")
    if set(targets) & set(PYTHON) and not importlib.util.find_spec("atheris"):
        parser.error("the Python targets need atheris: pip install atheris")
    if set(targets) & set(RUST) and not shutil.which("cargo"):
        parser.error("the Rust targets need nightly Rust and cargo-fuzz")
    WORK.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor(options.jobs) as pool:
        return not all(list(pool.map(lambda target: fuzz(target, options.seconds), targets)))


sys.exit(main())
