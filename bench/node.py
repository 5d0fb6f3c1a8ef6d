"""What a user pays: the sidecar's CPU on a node, as a share of what Fluent Bit takes to collect the same logs."""

import asyncio
import contextlib
import hashlib
import itertools
import json
import os
import random
import re
import shutil
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

import aiohttp

from bench import programs, traffic
from bench.footprint import Figure
from bench.text import TextWorkload
from bench.throughput import check, local
from sidecar.state.retained import segments
from sidecar.state.retained.journal import Journal
from sidecar.state.retained.places import Folder
from sidecar.times import iso_time
from tests.support.programs import free_port

_CONTAINERS, _TENANTS, _LINES_A_SECOND, _TICKS_A_SECOND = 100, 20, 2000, 20
_WARM_SECONDS = 15
_LOGHUB = os.environ.get("LOGHUB", "")


def _container(folder: Path, number: int) -> Path:
    """Makes a container's log file, and the metadata that Fluent Bit would otherwise ask the API server for."""
    tenant, pod, digest = f"team{number % _TENANTS}", f"app{number}-7d9f8b6c5-x2x9q", hashlib.sha256(b"%d" % number)
    labels = {"app.kubernetes.io/name": f"app{number}", "pod-template-hash": "7d9f8b6c5"}
    status = {"name": "app", "containerID": f"containerd://{digest.hexdigest()}", "image": f"shop/app{number}:1.4.2"}
    described = {
        "metadata": {"name": pod, "namespace": tenant, "uid": digest.hexdigest()[:36], "labels": labels},
        "spec": {"nodeName": "node-1"},
        "status": {"containerStatuses": [status | {"imageID": f"shop/app{number}@sha256:{digest.hexdigest()}"}]},
    }
    (folder / f"{tenant}_{pod}.meta").write_text(json.dumps(described))
    (path := folder / f"{pod}_{tenant}_app-{digest.hexdigest()}.log").touch()
    return path


def _shipper(folder: Path, to: int, health: int) -> programs.Program:
    """The input and the filter are set as in Fluent Bit's own chart."""
    tail = {"name": "tail", "path": f"{folder}/*.log", "multiline.parser": "docker, cri", "tag": "kube.*"}
    kubernetes = {
        "name": "kubernetes",
        "match": "kube.*",
        "merge_log": "on",
        "keep_log": "off",
        "kube_tag_prefix": f"kube{str(folder).replace('/', '.')}.",
        "kube_meta_preload_cache_dir": str(folder),
        "kube_url": f"http://127.0.0.1:{free_port()}",
    }
    forward = {"name": "forward", "match": "kube.*", "host": "127.0.0.1", "port": to, "require_ack_response": "on"}
    pipeline = {
        "inputs": [tail | {"mem_buf_limit": "5MB"}, {"name": "forward", "listen": "127.0.0.1", "port": health}],
        "filters": [kubernetes],
        "outputs": [forward | {"retry_limit": "no_limits"}],
    }
    return programs.Program(["fluent-bit", "-c"], {"service": {"flush": 1, "log_level": "warn"}, "pipeline": pipeline})


class _Writers:
    """The container of rank n writes 1/n as many lines as the busiest."""

    def __init__(self, paths: list[Path]) -> None:
        samples = itertools.cycle(TextWorkload(0, _LOGHUB).containers.values())
        self._files = [(path, itertools.cycle(lines)) for path, lines in zip(paths, samples, strict=False)]
        self._weights = list(itertools.accumulate(1 / rank for rank in range(1, len(paths) + 1)))
        self._draw = random.Random(1)
        self.lines = 0

    async def write(self, seconds: float) -> None:
        began = time.monotonic()
        for tick in range(1, round(seconds * _TICKS_A_SECOND) + 1):
            now = iso_time(time.time_ns())
            for path, lines in self._draw.choices(
                self._files, cum_weights=self._weights, k=_LINES_A_SECOND // _TICKS_A_SECOND
            ):
                with path.open("a") as file:
                    file.write(f"{now} stdout F {next(lines)}\n")
                self.lines += 1
            await asyncio.sleep(began + tick / _TICKS_A_SECOND - time.monotonic())


def _journal_bytes(retained: Folder) -> int:
    return sum(journal.size_bytes for journal in segments.journals(retained))


def _deferred_seconds(retained: Folder, earlier_bytes: int) -> float:
    """A server compresses its journal only every few minutes. This is that work for what it has grown by."""
    size_bytes, began = _journal_bytes(retained), time.process_time()
    for segment in list(segments.journals(retained)):
        if journal := Journal.adopt(retained, segment):
            with contextlib.closing(journal):
                journal.finish(time.time_ns(), is_last=True, keeps_empty=False)
    return (time.process_time() - began) * (size_bytes - earlier_bytes) / max(size_bytes, 1)


async def share(scale: float) -> AsyncIterator[Figure]:
    if not shutil.which("fluent-bit"):
        return
    port, to, health, admin = (free_port() for _ in range(4))
    listen: dict[str, Any] = {"forward": {**local(port), "to": local(to)}, "admin": local(admin)}
    seconds = max(60 * scale, 2)
    with tempfile.TemporaryDirectory() as name:
        retained = Folder(Path(name, "retained"))
        options: dict[str, Any] = {"retain": {"dir": str(retained.root)}, "state": {"dir": "state"}}
        options["tenant_from"] = "kubernetes.namespace_name"
        writers = _Writers([_container(Path(name), number) for number in range(_CONTAINERS)])
        async with (
            traffic.forward_sink(to, keep=False),
            programs.running(programs.sidecar(listen, {"type": "condense"}, **options), port) as ours,
            programs.running(_shipper(Path(name), port, health), health) as theirs,
        ):
            await writers.write(min(_WARM_SECONDS, seconds))
            before = list(map(programs.cpu_seconds, (ours, theirs)))
            earlier_bytes = _journal_bytes(retained)
            await writers.write(seconds)
            our_seconds, their_seconds = (
                programs.cpu_seconds(ours) - before[0],
                programs.cpu_seconds(theirs) - before[1],
            )
            peak_mib = programs.peak_mib(ours.pid)
            await _check_arrived(admin, writers.lines)
        our_seconds += _deferred_seconds(retained, earlier_bytes)
    label = "node" if _LOGHUB else "node, generated text"
    yield Figure(f"{label}: the sidecar's CPU", our_seconds / seconds * 100, "% of a core")
    yield Figure(f"{label}: Fluent Bit's CPU", their_seconds / seconds * 100, "% of a core")
    yield Figure(f"{label}: the sidecar's CPU, as a share of Fluent Bit's", our_seconds / their_seconds, "x", 0.25)
    yield Figure(f"{label}: the sidecar's peak RSS", peak_mib, "MiB")


async def _check_arrived(admin: int, lines: int) -> None:
    for _ in range(50):
        async with aiohttp.request("GET", f"http://127.0.0.1:{admin}/metrics") as response:
            counts = re.findall(r'(?m)^sidecar_name_received_records_total\{.*"team.*\} (.+)', await response.text())
        if sum(map(float, counts)) >= lines:
            break
        await asyncio.sleep(0.2)
    check((len(counts), sum(map(float, counts))) == (_TENANTS, lines), "the number of tenants and of lines")


ALL = {"node": share}
