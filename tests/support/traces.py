"""Events of several lines, as real runtimes printed them. tests/data/traces/README.md says which."""

from pathlib import Path

ALL_TRACES = {
    file.stem: file.read_text().removesuffix("\n")
    for file in sorted((Path(__file__).parents[1] / "data/traces").glob("*.txt"))
}
MADE_UP = {
    "mysql-slow": "# Time: 2027-01-15T08:00:00.123456Z\n# User@Host: shop[shop] @ localhost []  Id:     8\n"
    "# Query_time: 2.000213  Lock_time: 0.000000 Rows_sent: 1\nSET timestamp=1800000000;\nSELECT id\nFROM stock;",
    "mysql-deadlock": "*** (1) TRANSACTION:\nTRANSACTION 1808, ACTIVE 9 sec\nUPDATE stock SET n = 0\n\n"
    "*** (2) TRANSACTION:\nTRANSACTION 1809, ACTIVE 4 sec\n*** WE ROLL BACK TRANSACTION (2)",
    "json-indented": '{\n  "order": 7,\n  "items": [\n    "tea"\n  ]\n}',
}
_JOINED = (  # those that the presets below make one record of
    *("go-deadlock", "go-goroutines", "go-nested", "go-overflow", "go-quit"),
    *("java-caused-by", "java-circular", "java-future", "java-long-message"),
    *("python-chained", "python-group", "python-local", "python-recursion", "python-syntax"),
)
TRACES = {name: ALL_TRACES[name] for name in _JOINED}
EVERY_LANGUAGE = {"type": "join", "preset": ["java", "python", "go"]}
EVENTS = [event for name, trace in TRACES.items() for event in (f"running {name}", trace)] + ["done"]
LINES = "\n".join(EVENTS).split("\n")
