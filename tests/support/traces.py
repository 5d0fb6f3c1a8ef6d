"""Stack traces, as OpenJDK 17, CPython and Go 1.26 printed them for small programs that fail on purpose."""

from pathlib import Path

TRACES = {
    file.stem: file.read_text().removesuffix("\n")
    for file in sorted((Path(__file__).parents[1] / "data/traces").glob("*.txt"))
}
EVERY_LANGUAGE = {"type": "join", "preset": ["java", "python", "go"]}
EVENTS = [event for name, trace in TRACES.items() for event in (f"running {name}", trace)] + ["done"]
LINES = "\n".join(EVENTS).split("\n")
