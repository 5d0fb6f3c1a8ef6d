"""The words that `condense` knows. `Word` says what each group means."""

from sidecar import kernel
from sidecar.kernel.types import Word

# A word that starts with one of these has its flag: `fail` covers failed, failure and FailedMount.
_STEMS = {
    Word.ERROR: """
        abort cannot corrupt crash critical deadline deadlock declin denied deny emerg err exceed exception exhaust fail
        fatal fault forbid illegal invalid kill malform overflow panic refus reject segfault severe timedout timeout
        unable unauth unavail unexpect unhandled unhealth unreach violat
    """,
    Word.PROTECTED: """
        accept allow backoff cancel complet disabl disconnect enabl evict expir succe throttl unsucce warn
    """,
}

# Whole words, in any case. They count inside a name too, so `link_down` is as fixed as `down`.
_WORDS = {
    Word.ERROR: "alert crit dpanic ftl oom",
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
    Word.LEVEL_KEY: "level levelname levelno loglevel lvl severity severitytext",
    Word.PRIORITY_KEY: "pri priority",
    Word.OTLP_LEVEL_KEY: "severitynumber",
    Word.TEXT_KEY: """
        action cause decision event eventname flags health kind message method msg op operation outcome phase reason
        state type verb verdict
    """,
    Word.MEASURE_KEY: """
        bytes duration elapsed latency len length ms ns pid port seconds seq size tid time took us
    """,
    Word.IGNORED: """
        cursor date datetime monotonictimestamp observedtimestamp offset realtimetimestamp recordnumber
        sourcerealtimetimestamp spanid time timestamp traceflags traceid traceparent ts
    """,
    Word.SOURCE: """
        appname containerid containername docker hostname ident kubernetes logfilename logfilepath logiostream podname
        systemdunit
    """,
    Word.OUTER_SOURCE: """
        app computer container file filename host instance namespace node pod resource service source stream
    """,
    Word.MESSAGE: "body log message",
    Word.SUMMARY: "dedup",
}

# Whole tokens, in exactly this case.
_TOKENS = {
    Word.DATE: "Jan Feb Mar Apr May Jun Jul Aug Sep Oct Nov Dec Mon Tue Wed Thu Fri Sat Sun AM PM",
    Word.UNIT: "ns µs us ms s sec secs seconds B KB kB MB GB TB KiB MiB GiB byte bytes",
    Word.HTTP: "GET HEAD POST PUT PATCH DELETE OPTIONS CONNECT",
}


def _flags(*tables: dict[int, str]) -> tuple[tuple[bytes, int], ...]:
    flags: dict[bytes, int] = {}
    for flag, words in (pair for table in tables for pair in table.items()):
        for word in words.encode().split():
            flags[word] = flags.get(word, 0) | flag
    return tuple(flags.items())


WORDS, STEMS = _flags(_WORDS, _TOKENS), _flags(_STEMS)
TOKENIZER = kernel.Tokenizer(WORDS, STEMS)
