"""Starts a server, sends it two tenants' logs over gRPC, and shows what comes back. `--web` goes on to a page."""

import contextlib
import json
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path

from sidecar.client import Client

HERE = Path(__file__).parent
SHOWN = 4
SIDECAR = [sys.executable, "-m", "sidecar"]


def show(title: str, records: list[dict[str, object]], most: int) -> None:
    lines = [json.dumps(record, separators=(",", ":"), ensure_ascii=False) for record in records]
    print(f"{title}: {len(lines)} records, {sum(len(line.encode()) for line in lines):,} bytes")
    for line in lines[:most]:
        print("   ", line)
    if len(lines) > most:
        print("    ...")


def send(address: str, tenant: str) -> None:
    before = [json.loads(line) for line in (HERE / f"{tenant}.jsonl").read_text().splitlines()]
    with Client(address, tenant=tenant) as client:
        answers = [*client.process((datetime.fromisoformat(r["time"]), r) for r in before), *client.flush()]
    print()
    show(f"{tenant}, before", before, SHOWN)
    show(f"{tenant}, after", [record.fields for answer in answers for record in answer.records], len(before))


@contextlib.contextmanager
def running(*arguments: str) -> Iterator[dict[str, str]]:
    """Yields the line that the command logs when it is ready."""
    with subprocess.Popen([*SIDECAR, *arguments], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert process.stderr
            if '"serving"' not in (first_line := process.stderr.readline()):
                sys.exit(first_line)
            threading.Thread(target=process.stderr.read, daemon=True).start()  # or a full pipe would stop it
            yield json.loads(first_line)
        finally:
            process.terminate()
            process.wait()


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def main() -> None:
    subprocess.run([*SIDECAR, "--version"], check=True)
    with tempfile.TemporaryDirectory() as folder:
        address = f"unix:{folder}/grpc.sock"  # so that no port can be in the way
        shutil.copy(HERE / "rules.yaml", folder)
        server_options = {
            "listen": {"grpc": {"address": address}, "admin": {"address": f"127.0.0.1:{free_port()}"}},
            "state": {"dir": f"{folder}/state"},
            "retain": {"dir": f"{folder}/retained"},
        }
        Path(folder, "server.json").write_text(json.dumps(server_options))
        with running("serve", "-c", folder):
            send(address, "shop")
            print("The errors, the refunds and the one slow request passed. The last record counts the rest.")
            send(address, "search")
            if "--web" not in sys.argv:
                print("\nNothing was lost. To search the dropped records in a browser, run: make demo-web")
                return
            with running("web", "-c", folder, "--listen", "127.0.0.1:0") as web, contextlib.suppress(KeyboardInterrupt):
                print(f"\nOpen {web['url']}?tenant=shop in a browser. Ctrl-C ends the demo.", flush=True)
                threading.Event().wait()


if __name__ == "__main__":
    main()
