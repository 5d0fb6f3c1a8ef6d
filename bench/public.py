"""The bytes that `condense` keeps of public logs, with each line at its own time.

    python -m bench.public FOLDER [--options JSON] [--only NAME]

FOLDER holds copies of these repositories on GitHub, each under its own name: logpai/loghub, simagix/hatchet,
darold/pgbadger and IntelligentDDS/Nezha. One that is absent is left out.
"""

import argparse
import json
import statistics
from pathlib import Path

from bench import loghub, samples
from sidecar import kernel
from sidecar.text import table

READERS = {
    "loghub": samples.loghub_records,
    "hatchet": samples.hatchet_records,
    "pgbadger": samples.pgbouncer_records,
    "nezha": samples.nezha_records,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, metavar="FOLDER")
    parser.add_argument("--options", type=json.loads, default={}, metavar="JSON", help="options for the rule")
    parser.add_argument("--only", choices=READERS, help="measure one repository")
    arguments = parser.parse_args()
    copies = {path.name.lower(): path for path in arguments.folder.glob("*/")}
    names = [name for name in READERS if name in copies and arguments.only in (None, name)]
    if not names:
        parser.error(f"{arguments.folder} has no folder named {arguments.only or ' or '.join(READERS)}")

    rows, shares = [("", "", "lines", "lines kept", "bytes kept")], {}
    for name in names:
        for log, records in READERS[name](copies[name]):
            left = loghub.volume(loghub.CONDENSE | arguments.options, records)
            shares[name, log] = left.kept_bytes / left.size_bytes
            rows.append((name, log, f"{left.lines:,}", f"{left.kept / left.lines:.2%}", f"{shares[name, log]:.2%}"))
    for name in (*names, "all"):
        if own := [share for (repository, _), share in shares.items() if name in (repository, "all")]:
            rows.append((name, f"mean of {len(own)}", "", "", f"{statistics.mean(own):.2%}"))
    print(*table(rows, 2), sep="\n")
    if "loghub" in names:
        results = [loghub.learned(lines) for lines in samples.read_loghub(copies["loghub"]).values()]
        lost, kinds = sum(each.lost for each in results), sum(each.kinds for each in results)
        print(f"\nWith `errors: count` and no expiry, loghub loses {lost} of its {kinds:,} kinds of event.")
    print(f"The sidecar used the {kernel.NAME} kernel.")


if __name__ == "__main__":
    main()
