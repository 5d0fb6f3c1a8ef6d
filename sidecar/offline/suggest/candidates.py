"""The candidate rules, from cautious to aggressive. Each ignores all that the one before it does, and more.

The key is always the whole record without the ignored fields, so a field that the sample lacked still counts.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from sidecar.chunk import raw
from sidecar.config.convert import convert
from sidecar.offline.suggest.profile import Field, Role, tells_outcome
from sidecar.options.patterns import compile_pattern
from sidecar.options.values import Duration
from sidecar.rules.condense import Condense
from sidecar.rules.normalize import MaskName, OwnMask, masks_for

Mask = str | dict[str, str]

# The `numbers` mask must leave these alone, or a failure would be merged into a success.
_STATUSES = (
    r'HTTP/[0-9.]+"? [1-5][0-9]{2}\b',
    r'(?i)(?:\b|_)(?:status|code|errno|error|exit|signal|rc)(?:code)?"?[=: ]+"?-?[0-9]{1,5}(?:\.?$|[^\w.:/-])',
)
_BARE_STATUS = r" [1-5][0-9]{2}(?: |$)"  # only among requests, where such a number is very likely one
_REQUEST = re.compile(r"\b(?:GET|HEAD|POST|PUT|PATCH|DELETE) /\S* (?:[-=>a-z]+ )?[1-5][0-9]{2}(?: |$)")
_NAME = r"^[\w.:-]+$"  # masks apply to every string in a key, and would take `web-1` for `web-2`
_PATTERNS = (r"[\w.+-]+@[\w-]+(?:\.[\w-]+)+", r'\?[\w.%-]+=[^\s"]*')  # an email address; a query string
_PAIR = re.compile(r'\b([A-Za-z][A-Za-z0-9_]{0,40})=([^\s,;&"]+)')
_NAMING = (Role.SOURCE, Role.OUTCOME, Role.LABEL)
_MANY = 10  # A `name=value` pair is masked if it has this many values.
_MOST_PAIRS = 5


class Candidate(NamedTuple):
    name: str
    ignore: list[Field]
    masks: list[Mask]

    def rule(self, window: str, summary: bool) -> dict[str, Any]:
        """Returns the rule as it is written in a configuration."""
        ignore = [str(field.path) for field in self.ignore]
        options = {"ignore": ignore, "normalize": self.masks, "window": window, "summary": summary}
        return {"type": "deduplicate", **{name: value for name, value in options.items() if value}}


class _Level(NamedTuple):
    roles: tuple[Role, ...]
    masks: tuple[MaskName, ...]
    meaning: str


LEVELS = {
    "exact": _Level((), (), "Records that are equal in every field."),
    "cautious": _Level((Role.TIME, Role.COUNTER), ("timestamps",), "Records that differ only in when they were made."),
    "moderate": _Level((Role.ID,), ("uuids", "hex"), "Records that differ only in times and ids."),
    "bold": _Level(
        (Role.MEASURE,), ("ips", "numbers"), "Records that differ only in times, ids, addresses and numbers."
    ),
    "aggressive": _Level(
        (Role.SOURCE,), ("case", "whitespace"), "Records that say the same, whatever their sender or their values."
    ),
}


CONDENSE = "condense"  # the one candidate that is not a level


def condense_rule(window: str, summary: bool) -> dict[str, Any]:
    """Returns the rule with only the options that differ from its defaults."""
    options = {} if Duration.parse(window) == Condense().window else {"window": window}
    return {"type": CONDENSE, **options, **({} if summary else {"summary": False})}


def meaning(name: str) -> str:
    if name == CONDENSE:
        return "Records of one pattern, which it learns as it runs. It keeps severities and statuses apart."
    return LEVELS[name].meaning


def candidates(fields: list[Field]) -> Iterator[Candidate]:
    roles: set[Role] = set()
    masks: list[Mask] = []
    for name, level in LEVELS.items():
        roles.update(level.roles)
        kept = [field for field in fields if field.role not in roles and field.role != Role.CONSTANT]
        texts = {text for field in kept for text in field.strings if field.role == Role.TEXT or " " in text}
        if name == "aggressive":
            for mask in [*_learned(texts, masks), *level.masks]:
                if len(_masked(texts, [*masks, mask])) < 0.98 * len(_masked(texts, masks)):
                    masks.append(mask)
        else:
            for mask in level.masks:
                if _masked(texts, [*masks, mask]) != _masked(texts, masks):
                    masks.append(mask)
        keep = _keep_patterns(kept, texts, masks)
        yield Candidate(name, [field for field in fields if field.role in roles], [*masks, *keep])


def _masked(texts: set[str], masks: list[Mask]) -> set[bytes]:
    compiled = masks_for(convert(masks, tuple[MaskName | OwnMask, ...]))
    return {compiled.apply(raw(text)) if compiled else raw(text) for text in texts}


def _keep_patterns(kept: list[Field], texts: set[str], masks: list[Mask]) -> list[Mask]:
    patterns = []
    if "numbers" in masks:
        patterns += [pattern for pattern in _STATUSES if _found(pattern, texts)]
        patterns += [_BARE_STATUS] * any(map(_REQUEST.search, texts))
    is_name = compile_pattern(_NAME).found_in
    names = {text for field in kept if field.role in _NAMING for text in field.strings if is_name(raw(text))}
    patterns += [_NAME] * (_masked(names, [mask for mask in masks if mask != "case"]) != _masked(names, []))
    return [{"keep": pattern} for pattern in patterns]


def _found(pattern: str, texts: set[str]) -> bool:
    return any(map(compile_pattern(pattern).found_in, map(raw, texts)))


def _learned(texts: set[str], masks: list[Mask]) -> Iterator[Mask]:
    """Suggests masks for what the built-in ones miss: `name=value` pairs, email addresses and query strings."""
    values: defaultdict[str, set[str]] = defaultdict(set)
    for text in _masked(texts, masks):
        for name, value in _PAIR.findall(text.decode(errors="replace")):
            values[name].add(value)
    counts = Counter({name: len(values[name]) for name in sorted(values) if not tells_outcome(name)})
    for name, count in counts.most_common(_MOST_PAIRS):
        if count >= _MANY and name.lower() not in ("msg", "message"):
            yield {"pattern": rf'\b{name}=[^\s,;&"]+'}
    yield from ({"pattern": pattern} for pattern in _PATTERNS)
