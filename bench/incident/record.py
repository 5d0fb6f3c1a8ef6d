"""Runs a small shop on loopback (nginx, Node, Java and Postgres), and records what Fluent Bit ships of its logs."""

import asyncio
import contextlib
import hashlib
import json
import os
import shutil
import subprocess
import tempfile
import time
import uuid
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TextIO

import aiohttp
import msgpack

from bench.incident import load
from bench.incident.recording import Recording
from sidecar.times import SECOND
from tests.support.programs import free_port, listening

PROGRAMS = ("nginx", "initdb", "postgres", "psql", "node", "java", "fluent-bit")
PODS = {
    "nginx": "nginx-7c5ddbdf54-x8k2p",
    "storefront": "storefront-6d4b75cb6d-q7w9z",
    "orders": "orders-5f6c8d9b47-m4n2v",
    "postgres": "postgres-0",
}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def _pod(name: str) -> dict[str, Any]:
    """What the API server would say of it."""
    image = f"registry.example/shop/{name}"
    container = {
        "name": name,
        "image": f"{image}:1.4.2",
        "imageID": f"{image}@sha256:{_digest(image)}",
        "containerID": f"containerd://{_digest(name)}",
    }
    return {
        "metadata": {
            "name": PODS[name],
            "namespace": "shop",
            "uid": str(uuid.UUID(_digest(PODS[name])[:32])),
            "labels": {"app.kubernetes.io/name": name, "app.kubernetes.io/instance": "shop"},
        },
        "spec": {"nodeName": "node-1"},
        "status": {"containerStatuses": [container]},
    }


def _prepare(folder: Path, ports: dict[str, int], requests: list[load.Request]) -> None:
    for source in Path(__file__).with_name("shop").iterdir():
        text = source.read_text()
        for name, port in ports.items():
            text = text.replace(f"{name.upper()}_PORT", str(port))
        (folder / source.name).write_text(text)
    (folder / "plan.tsv").write_text("".join(f"{each.trace}\t{each.database_seconds}\n" for each in requests))
    (folder / "var/log/containers").mkdir(parents=True)
    (folder / "pods").mkdir()
    for name, pod in PODS.items():
        (folder / "pods" / f"shop_{pod}.meta").write_text(json.dumps(_pod(name)))


async def _write_cri(lines: asyncio.StreamReader, stream: str, file: TextIO) -> None:
    async for line in lines:
        seconds, nanos = divmod(time.time_ns(), SECOND)
        file.write(f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%S}.{nanos:09}Z {stream} F {line.decode()}")
        file.flush()


@contextlib.asynccontextmanager
async def _running(command: list[str], **options: Any) -> AsyncIterator[Any]:
    process = await asyncio.create_subprocess_exec(*command, **options)
    try:
        yield process
    finally:
        if process.returncode is None:
            process.terminate()
        await process.wait()


@contextlib.asynccontextmanager
async def _container(folder: Path, name: str, port: int, command: list[str], **options: Any) -> AsyncIterator[None]:
    """Yields once it listens. Its output goes to a file, as a container runtime writes it."""
    path = folder / "var/log/containers" / f"{PODS[name]}_shop_{name}-{_digest(name)}.log"
    with path.open("w") as file:
        async with _running(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options) as process:
            streams = {"stdout": process.stdout, "stderr": process.stderr}
            writers = asyncio.gather(*(_write_cri(lines, stream, file) for stream, lines in streams.items()))
            while not listening(port):
                if writers.done():
                    raise RuntimeError(f"{command[0]} ended: {path.read_text()}")
                await asyncio.sleep(0.05)
            yield
            if process.returncode is not None:
                raise RuntimeError(f"{command[0]} ended under the load: {path.read_text()[-2000:]}")
        await writers


@contextlib.asynccontextmanager
async def _shop(folder: Path, ports: dict[str, int], jdbc: Path) -> AsyncIterator[None]:
    storefront, orders, postgres = (str(ports[name]) for name in ("storefront", "orders", "postgres"))
    user = "nobody" if os.geteuid() == 0 else None  # Postgres refuses to run as root
    if user:
        shutil.chown(folder, user)
    initdb = ["initdb", "--no-sync", "--auth=trust", "--username=postgres", "data"]
    subprocess.run(initdb, cwd=folder, user=user, check=True, stdout=subprocess.DEVNULL)
    database = ["postgres", "-D", "data", "-h", "127.0.0.1", "-p", postgres, "-k", "", "-F"]
    psql = ["psql", "-qX", "-v", "ON_ERROR_STOP=1", "-h", "127.0.0.1", "-p", postgres, "-U", "postgres"]
    services = {
        "orders": ["java", "-XX:TieredStopAtLevel=1", "-cp", str(jdbc), "Orders.java", orders, postgres],
        "storefront": ["node", "storefront.js", storefront, orders],
        "nginx": ["nginx", "-p", ".", "-e", "stderr", "-c", "nginx.conf"],
    }
    async with contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(_container(folder, "postgres", int(postgres), database, user=user))
        await asyncio.sleep(1)  # it listens a moment before it takes connections
        subprocess.run([*psql, "-f", "schema.sql"], cwd=folder, check=True)
        for name, command in services.items():
            await stack.enter_async_context(_container(folder, name, ports[name], command))
        yield


async def _send(requests: list[load.Request], port: int) -> None:
    began = time.monotonic()

    async def send(request: load.Request) -> None:
        async with session.request(request.method, request.url, headers=request.headers) as response:
            await response.read()

    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as session, asyncio.TaskGroup() as tasks:
        for request in requests:
            await asyncio.sleep(began + request.at_seconds - time.monotonic())
            tasks.create_task(send(request))


async def record(seconds: float, seed: int, jdbc: Path) -> Recording:
    frames: list[tuple[int, bytes]] = []

    async def capture(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        unpacker, received, start = msgpack.Unpacker(raw=True), bytearray(), 0
        while data := await reader.read(2**20):
            unpacker.feed(data)
            received += data
            for _ in unpacker:
                frames.append((time.time_ns(), bytes(received[start : unpacker.tell()])))
                start = unpacker.tell()
        writer.close()

    ports, requests = {name: free_port() for name in (*PODS, "forward", "unused")}, load.plan(seconds, seed)
    with tempfile.TemporaryDirectory(prefix="shop-") as name:
        folder = Path(name)
        _prepare(folder, ports, requests)
        async with (
            await asyncio.start_server(capture, "127.0.0.1", ports["forward"]),
            _shop(folder, ports, jdbc),
            _running(["fluent-bit", "-q", "-c", "fluent-bit.conf"], cwd=folder),
        ):
            await asyncio.sleep(1)
            began_ns = time.time_ns()
            await _send(requests, ports["nginx"])
            await asyncio.sleep(2)  # for Fluent Bit's last flush
    start_ns, end_ns = (began_ns + round(share * seconds * SECOND) for share in load.INCIDENT)
    return Recording((start_ns, end_ns), frames)
