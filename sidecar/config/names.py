"""Which entry under `tenants` a tenant name belongs to, and where two entries claim the same names."""

import fnmatch
import re
from collections.abc import Iterator

from sidecar.config.options import DEFAULT_TENANT, Config, Tenant

UNMATCHED, OVERFLOW = "(unmatched)", "(overflow)"  # labels for names with no rules, and with no room
_NO_RULES = Tenant()
_WILDCARD = re.compile(r"[*?]")


def _ends(pattern: str) -> tuple[str, str]:
    """The text before its first wildcard, and after its last."""
    parts = _WILDCARD.split(pattern)
    return parts[0], parts[-1]


def fits(name: str, pattern: str) -> bool:
    return fnmatch.fnmatchcase(name, pattern.replace("[", "[[]"))


def is_overflow(name: str) -> bool:
    return name.startswith(OVERFLOW)


class TenantResolver:
    """A look-up tries only the patterns that start and end as the name does, so their number hardly matters."""

    def __init__(self, config: Config) -> None:
        self._tenants = config.tenants
        matches = [(pattern, label) for label, tenant in config.tenants.items() for pattern in tenant.match]
        self.exact = {p: label for p, label in matches if not _WILDCARD.search(p)} | {n: n for n in config.tenants}
        self._patterns: dict[tuple[str, str], list[tuple[int, int, str, str]]] = {}  # by their ends; the least wins
        for place, (pattern, label) in enumerate(matches):
            if _WILDCARD.search(pattern):
                self._patterns.setdefault(_ends(pattern), []).append((-len(pattern), place, pattern, label))
        self._lengths = {(len(start), len(end)) for start, end in self._patterns}
        usual = config.tenants.get(DEFAULT_TENANT, _NO_RULES).edits
        self.overflows = {OVERFLOW: Tenant(rules=usual)}  # the names that stand in for those with no room
        for label, tenant in config.tenants.items():
            if tenant.match and tenant.edits != usual:
                self.overflows[f"{OVERFLOW} {label}"] = Tenant(rules=tenant.edits)

    def look_up(self, name: str) -> tuple[str, Tenant]:
        """The label and options for a name: an exact name wins, then the longest pattern, then `default`."""
        if is_overflow(name):
            return OVERFLOW, self.overflows.get(name, self.overflows[OVERFLOW])
        label = self.exact.get(name) or next(self._matching(name), DEFAULT_TENANT)
        return (label, self._tenants[label]) if label in self._tenants else (UNMATCHED, _NO_RULES)

    def overflow_name(self, name: str) -> str:
        """A name with no room gets only the edits of its entry, under a name that it shares with others."""
        shared = f"{OVERFLOW} {self.look_up(name)[0]}"
        return shared if shared in self.overflows else OVERFLOW

    def _matching(self, name: str) -> Iterator[str]:
        ends = {(name[:start], name[len(name) - end :]) for start, end in self._lengths}
        for *_, pattern, label in sorted(each for key in ends for each in self._patterns.get(key, ())):
            if fits(name, pattern):
                yield label


def overlaps(config: Config) -> Iterator[str]:
    """A warning for each pair of entries whose `match` has a name in common."""
    matches = [(pattern, label) for label, tenant in config.tenants.items() for pattern in tenant.match]
    by_start: dict[str, list[tuple[int, str]]] = {}
    for index, (pattern, _) in enumerate(matches):
        start, end = _ends(pattern)
        by_start.setdefault(start, []).append((index, end))
    resolver = TenantResolver(config)
    for index, (pattern, label) in enumerate(matches):
        start, end = _ends(pattern)
        for length in range(len(start) + 1):
            for other, other_end in by_start.get(start[:length], ()):
                is_new = length < len(start) or other < index
                if is_new and (end.endswith(other_end) or other_end.endswith(end)) and matches[other][1] != label:
                    other_pattern, other_label = matches[other]
                    if (name := common_name(pattern, other_pattern)) is not None:
                        yield (
                            f'"{other_pattern}" of the tenant "{other_label}" overlaps "{pattern}" of "{label}"; '
                            f'for example, the name "{name}" goes to "{resolver.look_up(name)[0]}"'
                        )


def common_name(one: str, other: str) -> str | None:
    """A name that both patterns match, if there is one."""
    found, waiting = {(0, 0): ""}, [(0, 0)]  # how far each pattern has got, and a name that gets them there
    for i, j in waiting:
        a, b = one[i : i + 1], other[j : j + 1]
        steps = [((i + 1, j), "")] * (a == "*") + [((i, j + 1), "")] * (b == "*")
        if a and b and (a == b or a in "*?" or b in "*?"):
            steps.append(((i + (a != "*"), j + (b != "*")), (a + b).strip("*?")[:1] or "x"))
        for place, letter in steps:
            if place not in found:
                found[place] = found[i, j] + letter
                waiting.append(place)
    return found.get((len(one), len(other)))
