import argparse
import sys
import tempfile
import time
from pathlib import Path

from tests.chaos.peers import PEERS
from tests.chaos.run import faults, run


def main():
    parser = argparse.ArgumentParser("python -m tests.chaos", description="Kill the server under load; count the keys.")
    parser.add_argument("--protocol", action="append", choices=PEERS, help="by default, each in turn")
    parser.add_argument("--kills", type=int, default=200, help="SIGKILLs, and as many failures of the next hop")
    parser.add_argument("--records", type=int, help="the least to send; by default 5,000,000, or 200,000 with --retain")
    parser.add_argument("--retain", action="store_true", help="check that every record is sent on or can be recalled")
    parser.add_argument("--seed", type=int, default=0)
    options, failed = parser.parse_args(), False
    records = options.records or (200_000 if options.retain else 5_000_000)
    for protocol in options.protocol or PEERS:
        began = time.monotonic()
        with tempfile.TemporaryDirectory() as folder:
            result = run(protocol, Path(folder), options.kills, records, options.seed, retain=options.retain)
        figures = ", ".join(f"{value:,} {name.replace('_', ' ')}" for name, value in vars(result).items())
        print(f"{protocol}: {figures}, {time.monotonic() - began:.0f} s", flush=True)
        failed |= bool(faults(result))
    return failed


sys.exit(main())
