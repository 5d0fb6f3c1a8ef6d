"""Where loggers and shippers put a record's text, severity, source and trace id.

`condense`, `join` and the bridge to OTLP all read this table. A dot stands for a nested field, or for a flat key with a
dot in it. Where a record has several fields of one tuple, the first with a suitable value counts.
"""

from typing import NamedTuple


def path_of(name: str) -> tuple[bytes, ...]:
    return tuple(name.encode().split(b"."))


TEXT = ("log", "message", "msg", "body", "MESSAGE", "Message", "Body", "short_message", "@message", "@m", "@mt")

# Severity

# These hold a word of `SEVERITIES`, or a number.
LEVEL = (
    *("severity_text", "SeverityText", "severityText", "level", "severity", "levelname", "level_name", "log.level"),
    *("loglevel", "log_level", "logLevel", "LogLevel", "Level", "LEVEL", "Severity", "lvl", "@level", "@l"),
    *("error_severity", "levelno"),
)
SYSLOG_PRIORITY = ("PRIORITY", "priority", "pri")  # eight times the facility, if any, plus an index in `SYSLOG_LEVELS`
OTLP_SEVERITY_NUMBER = ("severity_number", "SeverityNumber", "severityNumber")

# Each level's word, in lower case, with its severity number in OTLP.
SEVERITIES = {
    **dict.fromkeys(["trace", "trc", "finest"], 1),
    **dict.fromkeys(["debug", "dbg", "verbose", "finer"], 5),
    "fine": 6,
    **dict.fromkeys(["info", "inf", "information", "informational"], 9),
    "notice": 10,
    **dict.fromkeys(["warn", "wrn", "warning"], 13),
    **dict.fromkeys(["err", "erro", "eror", "error", "severe"], 17),
    **dict.fromkeys(["crit", "critical"], 18),
    **dict.fromkeys(["alert", "dpanic"], 19),
    **dict.fromkeys(["emerg", "emergency", "fata", "fatal", "ftl", "panic"], 21),
}
SYSLOG_LEVELS = ("emerg", "alert", "crit", "err", "warning", "notice", "info", "debug")

# Pino and Bunyan count in tens, and GELF as syslog does. A level of 0 is an emergency in GELF, but usual in others.
NUMBERED_LEVELS = {10: "trace", 20: "debug", 30: "info", 40: "warn", 50: "error", 60: "fatal"}
NUMBERED_LEVELS |= dict(enumerate(SYSLOG_LEVELS[1:], 1))
_PYTHON_LEVELS = {10: "debug", 20: "info", 30: "warning", 40: "error", 50: "critical"}


def _scale(levels: dict[int, str]) -> dict[str, int]:
    return {str(number): SEVERITIES[word] for number, word in levels.items()}


# Groups of fields, each with the severity number for a value in lower case or in decimal. `priority` is left out,
# because it is as often that of a job or a ticket.
SEVERITY_SCALES = (
    (tuple(name for name in LEVEL if name != "levelno"), SEVERITIES | _scale(NUMBERED_LEVELS)),
    (("levelno",), _scale(_PYTHON_LEVELS)),
    (tuple(name for name in SYSLOG_PRIORITY if name != "priority"), _scale(dict(enumerate(SYSLOG_LEVELS * 24)))),
)

# Source

# These say where a record comes from, at any depth.
SOURCE = (
    *("kubernetes", "docker", "container_id", "container_name", "pod_name", "hostname", "appname", "ident"),
    *("log.file.name", "log.file.path", "log.iostream"),
    *("_SYSTEMD_UNIT", "SYSTEMD_UNIT", "SYSLOG_IDENTIFIER", "_HOSTNAME", "CONTAINER_ID", "CONTAINER_NAME"),
)
# These do so only near the top. In the message, or deep in the record, they may mean anything.
OUTER_SOURCE = (
    *("app", "computer", "container", "file", "filename", "host", "instance", "namespace", "node", "pod", "resource"),
    *("service", "source", "stream"),
)
# The full paths that a shipper adds to every line of a stream. Unlike `service`, which a parser may find only in an
# event's first line, they are the same for all the lines of an event.
STREAM = (
    *("stream", "source", "container_id", "container_name", "docker.container_id", "file", "path", "filename", "tag"),
    *("host", "hostname", "appname", "ident"),
    *("kubernetes.namespace_name", "kubernetes.pod_namespace", "kubernetes.pod_name", "kubernetes.container_name"),
    *("kubernetes.container_id", "kubernetes.docker_id"),
    *("attributes.log.iostream", "attributes.log.file.path", "attributes.log.file.name", "attributes.stream"),
    *("attributes.container.id", "attributes.k8s.pod.name", "attributes.k8s.container.name"),
    *("_SYSTEMD_UNIT", "SYSTEMD_UNIT", "SYSLOG_IDENTIFIER", "_HOSTNAME", "HOSTNAME", "_PID"),
    *("CONTAINER_ID", "CONTAINER_NAME"),
)
# The full paths that give a source a name for people. A pod's name changes too often to be one.
SOURCE_NAME = (
    *("kubernetes.container_name", "resource.attributes.k8s.container.name", "resource.k8s.container.name"),
    *("attributes.k8s.container.name", "container_name", "CONTAINER_NAME", "container.name", "container"),
    *("resource.attributes.service.name", "resource.service.name", "service.name", "service_name", "service"),
    *("_SYSTEMD_UNIT", "SYSTEMD_UNIT", "app", "appname", "ident", "SYSLOG_IDENTIFIER"),
    *("attributes.log.file.name", "attributes.log.file.path", "log.file.path", "file", "filename"),
)

# Split lines

PART_BYTES = 16 << 10  # Docker and containerd split a longer line


class PartMark(NamedTuple):
    """A field and a value that say that the next record has more of this line."""

    field: str
    value: str | bool
    whole: str | None = None  # its value on a whole line, unless it is absent there
    others: tuple[str, ...] = ()  # more fields that only a part has
    longest: int = 0  # if set, a longer text is whole, whatever its mark


PART_MARKS = (
    PartMark("_p", "P", "F", longest=PART_BYTES),  # Fluent Bit leaves this on a line that it has put together
    PartMark("logtag", "P", "F"),
    PartMark("attributes.logtag", "P", "F"),
    PartMark("_partial", True),
    PartMark("partial_last", "false", others=("partial_message", "partial_id", "partial_ordinal")),
    PartMark(
        "CONTAINER_PARTIAL_MESSAGE",
        "true",
        others=("CONTAINER_PARTIAL_ID", "CONTAINER_PARTIAL_ORDINAL", "CONTAINER_PARTIAL_LAST"),
    ),
)

PART_FIELDS = tuple(name for mark in PART_MARKS for name in (mark.field, *mark.others))

# Traces

TRACE_ID = ("trace_id", "TraceId", "traceId", "traceID", "traceid", "trace.id", "otelTraceID", "@tr")
SPAN_ID = ("span_id", "SpanId", "spanId", "spanID", "spanid", "span.id", "otelSpanID", "@sp")
