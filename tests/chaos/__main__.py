import argparse
import sys
import tempfile
import time
from pathlib import Path

from tests.chaos.peers import PEERS
from tests.chaos.run import run


def main():
    parser = argparse.ArgumentParser("python -m tests.chaos", description="Kill the server under load; count the keys.")
    parser.add_argument("--protocol", action="append", choices=PEERS, help="by default, each in turn")
    parser.add_argument("--kills", type=int, default=200, help="SIGKILLs, and as many failures of the next hop")
    parser.add_argument("--records", type=int, default=5_000_000, help="the least to send")
    parser.add_argument("--seed", type=int, default=0)
    options, lost = parser.parse_args(), 0
    for protocol in options.protocol or PEERS:
        began = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            result = run(protocol, Path(folder), options.kills, options.records, options.seed)
        figures = ", ".join(f"{value:,} {name.replace('_', ' ')}" for name, value in result._asdict().items())
        print(f"{protocol}: {figures}, {time.monotonic() - began:.0f} s", flush=True)
        lost += result.lost
    return lost > 0


sys.exit(main())
