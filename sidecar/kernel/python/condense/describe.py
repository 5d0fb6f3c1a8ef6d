"""Shows a record's pattern as text. The condensers keep only hashes, so this one runs beside them, on few records."""

from typing import NamedTuple

from sidecar.kernel.python.condense.condenser import Condenser
from sidecar.kernel.python.condense.patterns import Learner
from sidecar.kernel.python.condense.tokens import NAME, NUMBER, TIME, Line, Token, Tokenizer
from sidecar.kernel.python.condense.windows import Output
from sidecar.kernel.types import CondenseSpec, Record


class Description(NamedTuple):
    pattern: bytes  # its words, without the punctuation between them
    is_error: bool
    continues: bool  # it is a later line of a stack trace
    has_steady_value: bool  # a number or a wildcard has had few values, so its value is part of the pattern


class _WatchedLearner(Learner):
    wildcards: frozenset[int] = frozenset()
    has_steady_value = False

    def _generalize(self, line: Line, pattern: int, wildcards: set[int]) -> int:
        pattern = super()._generalize(line, pattern, wildcards)
        self.wildcards = frozenset(wildcards)
        return pattern

    def _add_steady_values(self, pattern: int, watched: list[tuple[int, bool]]) -> int:
        result = super()._add_steady_values(pattern, watched)
        self.has_steady_value = result != pattern
        return result


def _shown(token: Token, is_wildcard: bool) -> bytes:
    if is_wildcard:
        return b"<*>"
    if token.kind >= NUMBER:
        return b"<time>" if token.kind == TIME else b"<number>"
    if token.kind == NAME and token.text != token.spelling:
        return b"/".join(b"<id>" if part == b"0" else part for part in token.spelling.split(b"/"))
    return token.spelling + b":" * token.is_key


class Describer(Condenser):
    def __init__(self, spec: CondenseSpec, tokenizer: Tokenizer) -> None:
        super().__init__(spec, tokenizer)
        self._learner = self._watched = _WatchedLearner(spec.slots)
        self.descriptions: list[Description] = []  # one is added for each record that can be read

    def _admit(
        self, record: Record, line: Line, group: int, may_drop: bool, now_ns: int, out: Output
    ) -> tuple[int, bool]:
        learner = self._watched
        learner.wildcards, learner.has_steady_value = frozenset(), False
        result = super()._admit(record, line, group, may_drop, now_ns, out)
        words = (_shown(token, index in learner.wildcards) for index, token in enumerate(line.tokens))
        continues = self._streams[line.source].lines > 1
        self.descriptions.append(
            Description(b" ".join(filter(None, words)), line.is_error, continues, learner.has_steady_value)
        )
        return result
