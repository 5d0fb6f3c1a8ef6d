"""Notices a condition or a key whose field is never present, or never has a type that it can use."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from sidecar import log
from sidecar.chunk import SECOND, Chunk
from sidecar.config.options import Config, Tenant
from sidecar.options.fields import FieldUse
from sidecar.rules.base import RuleOptions

_ENOUGH_RECORDS, _ENOUGH_NS = 1000, 60 * SECOND  # the server logs a field that has not worked after either
_SAMPLE_RECORDS, _SAMPLE_NS = 1000, SECOND  # after that, it looks at this many records this often
_WARNING = "a condition or a key has found no usable value in its field"
_SUMMARY = b"dedup"  # only summaries have this field, so a condition on it often finds nothing


@dataclass(slots=True)
class _Doubt:
    """A field that has not worked yet."""

    use: FieldUse
    records: int = 0
    kinds: set[int] = field(default_factory=set)  # of the values that it has had
    since_ns: int | None = None
    next_ns: int | None = None  # it is set once the field has been logged as absent


class FieldWatch:
    """Looks at each field until it has worked once. With no `doubts` left, there is no need to call `note`."""

    def __init__(self, tenant: str, rule: str | None, uses: tuple[FieldUse, ...]) -> None:
        self.tenant, self.rule, self.uses = tenant, rule, uses
        self.doubts = [_Doubt(use) for use in dict.fromkeys(uses) if use.path.steps[0] != _SUMMARY]

    def note(self, chunk: Chunk, now_ns: int) -> None:
        if chunk:
            self.doubts = [doubt for doubt in self.doubts if self._remains(doubt, chunk, now_ns)]

    def warnings(self) -> Iterator[str]:
        place = f'tenant "{self.tenant}"' + (f', rule "{self.rule}"' if self.rule else "")
        for doubt in self.doubts:
            if doubt.records:
                use, count = doubt.use, f"{doubt.records:,} record" + "s" * (doubt.records > 1)
                yield f'{place}: in {count}, the field {use} of "{use.option}" {use.problem(doubt.kinds)}'

    def _remains(self, doubt: _Doubt, chunk: Chunk, now_ns: int) -> bool:
        """A field that was logged as absent may only be rare, so it can still be logged for its type."""
        if doubt.next_ns is not None:
            if now_ns < doubt.next_ns:
                return True
            doubt.next_ns, chunk = now_ns + _SAMPLE_NS, chunk.slice(0, _SAMPLE_RECORDS)
        if (kinds := doubt.use.unusable(chunk)) is None:
            return False
        doubt.records += len(chunk)
        doubt.kinds |= kinds
        doubt.since_ns = now_ns if doubt.since_ns is None else doubt.since_ns
        is_enough = doubt.records >= _ENOUGH_RECORDS or now_ns - doubt.since_ns >= _ENOUGH_NS
        is_news = doubt.next_ns is None or doubt.kinds
        if not (is_enough and is_news and log.has_room(_WARNING)):  # a line that is written once must not be skipped
            return True
        use = doubt.use
        place = {"tenant": self.tenant} | ({"rule": self.rule} if self.rule else {})
        problem = f"it {use.problem(doubt.kinds)}"
        log.warning(_WARNING, **place, option=use.option, field=use, problem=problem, records=doubt.records)
        doubt.next_ns = now_ns + _SAMPLE_NS
        return not doubt.kinds


class FieldWatches:
    """All names under one entry of `tenants` share their watches. A reload keeps those whose fields are unchanged."""

    def __init__(self) -> None:
        self._watches: dict[tuple[str, str | None, bool], FieldWatch] = {}

    def of_exempt(self, label: str, config: Config, tenant: Tenant) -> FieldWatch:
        conditions = (config.exempt, tenant.exempt) if tenant.rules else ()
        return self._watch(label, None, False, (use for each in conditions if each for use in each.uses("exempt")))

    def of_rule(self, label: str, name: str, rule: RuleOptions) -> tuple[FieldWatch, FieldWatch]:
        """One watch for all the records that reach the rule, and one for those that it applies to."""
        return self._watch(label, name, False, rule.selector_uses()), self._watch(label, name, True, rule.uses())

    def keep_only(self, rules: Iterable[tuple[str, str]]) -> None:
        """`rules` are tenant labels with rule names."""
        wanted: set[tuple[str, str | None]] = {(label, each) for label, name in rules for each in (name, None)}
        self._watches = {key: watch for key, watch in self._watches.items() if key[:2] in wanted}

    def warnings(self) -> Iterator[str]:
        return (warning for watch in self._watches.values() for warning in watch.warnings())

    def _watch(self, label: str, name: str | None, is_selected: bool, uses: Iterable[FieldUse]) -> FieldWatch:
        key, wanted = (label, name, is_selected), tuple(uses)
        if key not in self._watches or self._watches[key].uses != wanted:
            self._watches[key] = FieldWatch(label, name, wanted)
        return self._watches[key]
