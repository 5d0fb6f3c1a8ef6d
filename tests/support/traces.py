"""Events of several lines, as real runtimes printed them. tests/data/traces/README.md says which."""

from pathlib import Path

ALL_TRACES = {
    file.stem: file.read_text().removesuffix("\n")
    for file in sorted((Path(__file__).parents[1] / "data/traces").glob("*.txt"))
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
