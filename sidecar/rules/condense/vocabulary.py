"""The words that `condense` knows. `Word` says what each group means."""

import re
from collections.abc import Iterable

from sidecar import kernel
from sidecar.kernel import conventions
from sidecar.kernel.types import DURATION, PERCENTAGE, SIZE, Word

_ERROR = 17  # as an OTLP severity number


def _joined(names: Iterable[str]) -> str:
    """`condense` knows a field by its letters, so `pod_name` and `podName` are both `podname`."""
    joined = (re.sub("[^a-z]", "", name.lower()) for name in names)
    return " ".join(name for name in joined if len(name) > 2)


# A word that starts with one of these has its flag: `fail` covers failed, failure and FailedMount.
_STEMS = {
    Word.TROUBLE: """
        abort cannot corrupt crash critical deadline deadlock declin denied deny emerg err exceed exception exhaust fail
        fatal fault forbid illegal invalid kill malform overflow panic refus reject segfault servfail severe timedout
        timeout unable unauth unavail unexpect unhandled unhealth unreach violat
    """,
    Word.PROTECTED: """
        accept allow backoff cancel complet disabl disconnect enabl evict expir succe throttl unsucce warn
    """,
}

# Whole words, in any case. They count inside a name too, so `link_down` is as fixed as `down`.
_WORDS = {
    Word.TROUBLE: "alert crit dpanic ftl oom",
    Word.PROTECTED: """
        absent active alive bad blocked broken busy closed dbg dead debug degraded done down empty false follower full
        good healthy high idle inactive inf info leader lost low missing negative never nil no non none normal not
        notice null off offline ok online open pass present ready red green yellow start stop stuck slow trace true
        undefined unknown unready unstable up valid verbose without wrn yes
    """,
    Word.CODE_KEY: """
        code dsn errno errorcode error err exit exitcode rc rcode result ret retcode retval return returned sig signal
        sqlstate status statuscode
    """,
    Word.STATUS_KEY: "code outcome result status statuscode",
    Word.EXIT_KEY: "errno exit exitcode exited exitstatus rc",
    Word.LEVEL_KEY: _joined(conventions.LEVEL),
    Word.PRIORITY_KEY: _joined(conventions.SYSLOG_PRIORITY),
    Word.OTLP_LEVEL_KEY: _joined(conventions.OTLP_SEVERITY_NUMBER),
    Word.OWN_LEVEL: _joined([*conventions.LEVEL, *conventions.SYSLOG_PRIORITY, *conventions.OTLP_SEVERITY_NUMBER]),
    Word.SEVERE: "fail " + " ".join(word for word, number in conventions.SEVERITIES.items() if number >= _ERROR),
    Word.MILD: " ".join(word for word, number in conventions.SEVERITIES.items() if number < _ERROR),
    Word.TEXT_KEY: """
        action cause decision event eventname flags health kind message method msg op operation outcome phase reason
        state type verb verdict
    """,
    Word.SIZE_KEY: "bytes len length size",
    Word.DURATION_KEY: "duration elapsed latency micros millis ms nanos ns rt rtt seconds secs time took us",
    Word.PERCENTAGE_KEY: "pct percent percentage utilization",
    Word.ID_KEY: """
        account conn connection customer gid id job line order pid port ppid req request seq session task thread tid
        txn uid user version
    """,
    Word.TIME_KEY: "time",
    Word.IGNORED: f"""
        cursor date datetime monotonictimestamp observedtimestamp offset realtimetimestamp recordnumber
        sourcerealtimetimestamp spanid timestamp traceflags ts {_joined(conventions.TRACE_ID)}
        {_joined(name for name in conventions.PART_FIELDS if not name.startswith("_"))}
    """,
    Word.TRACE_KEY: f"traceparent {_joined(conventions.TRACE_ID)}",
    Word.SOURCE: _joined(conventions.SOURCE),
    Word.OUTER_SOURCE: _joined(conventions.OUTER_SOURCE),
    Word.MESSAGE: _joined(conventions.TEXT),
    Word.SUMMARY: "dedup",
}

# What each unit measures, and its factor. A duration is in milliseconds.
_UNITS = {
    (DURATION, 1e-6): "ns nanoseconds",
    (DURATION, 1e-3): "µs us usec usecs microseconds мкс",
    (DURATION, 1.0): "ms msec msecs millis milliseconds мс 毫秒",
    (DURATION, 1e3): "s sec secs second seconds сек 秒",
    (DURATION, 6e4): "m min mins minute minutes",
    (DURATION, 36e5): "h hour hours",
    (SIZE, 1.0): "B byte bytes",
    (SIZE, 2.0**10): "K KB kB Ki KiB",
    (SIZE, 2.0**20): "M MB Mi MiB",
    (SIZE, 2.0**30): "G GB Gi GiB",
    (SIZE, 2.0**40): "TB TiB",
    (PERCENTAGE, 1.0): "%",
}

# Whole tokens, in exactly this case.
_TOKENS = {
    Word.DATE: "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec Mon Tue Wed Thu Fri Sat Sun AM PM",
    Word.UNIT: " ".join(_UNITS.values()),
    Word.HTTP: "GET HEAD POST PUT PATCH DELETE OPTIONS CONNECT",
}


def _flags(*tables: dict[int, str]) -> tuple[tuple[bytes, int], ...]:
    flags: dict[bytes, int] = {}
    for flag, words in (pair for table in tables for pair in table.items()):
        for word in words.encode().split():
            flags[word] = flags.get(word, 0) | flag
    return tuple(flags.items())


WORDS, STEMS = _flags(_WORDS, _TOKENS), _flags(_STEMS)
UNITS = tuple((name.encode(), *unit) for unit, names in _UNITS.items() for name in names.split())
TOKENIZER = kernel.Tokenizer(WORDS, STEMS, UNITS)
