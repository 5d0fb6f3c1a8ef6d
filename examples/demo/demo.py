"""Starts a server, sends it two tenants' logs over gRPC, and shows what comes back."""

import json
import shutil
import subprocess
import sys
import tempfile
from datetime import datetime
from pathlib import Path

from sidecar.client import Client

HERE = Path(__file__).parent
SHOWN = 4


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


def main() -> None:
    sidecar = [sys.executable, "-m", "sidecar"]
    subprocess.run([*sidecar, "--version"], check=True)
    with tempfile.TemporaryDirectory() as folder:
        address = f"unix:{folder}/grpc.sock"  # so that no port can be in the way
        shutil.copy(HERE / "rules.yaml", folder)
        server_options = {"listen": {"grpc": {"address": address}}, "state": {"dir": f"{folder}/state"}}
        Path(folder, "server.json").write_text(json.dumps(server_options))
        with subprocess.Popen([*sidecar, "serve", "-c", folder], stderr=subprocess.PIPE, text=True) as server:
            try:
                if server.stderr and '"serving"' not in (first_line := server.stderr.readline()):
                    sys.exit(first_line)
                send(address, "shop")
                print("The errors, the refunds and the one slow request passed. The last record counts the rest.")
                send(address, "search")
            finally:
                server.terminate()
                server.communicate()


if __name__ == "__main__":
    main()
