"""Writes the suggested rules as YAML, with the findings as comments."""

import json
import shlex
import sys
from collections.abc import Iterable, Iterator

import yaml

from sidecar.offline.suggest.study import Candidate, Study
from sidecar.text import printable


def configuration(study: Study, tenant: str | None, dry_run: bool) -> Iterator[str]:
    """All the candidates go to `tenant`. Without one, each becomes a tenant that is named after it."""
    yield from _comments([*study.about(), *_caveats(study), ""])
    if not study.candidates:
        yield from _comments(["No rule would drop even 1% of these records. Try --no-summary, or a longer --window."])
        yield "tenants: {}"
        return
    yield from _comments(_next_steps(study, tenant, dry_run))
    yield "tenants:"
    if tenant:
        yield f"  {json.dumps(tenant, ensure_ascii=False)}:"
        yield from _rules(study.candidates.values(), dry_run, "    ")
        return
    for name, candidate in study.candidates.items():
        yield f"  {name}:"
        yield from _rules([candidate], dry_run, "    ")


def team_file(study: Study, saved: float, dry_run: bool) -> Iterator[str]:
    yield from _comments(study.about())
    if study.candidates:
        yield f"# These rules save {saved:.1%} of the bytes, as compact JSON."
        yield from _rules(study.candidates.values(), dry_run, "")
    else:
        yield "# No rule is proposed, so every record passes."
        yield "rules: []"


def _rules(candidates: Iterable[Candidate], dry_run: bool, indent: str) -> Iterator[str]:
    yield f"{indent}rules:"
    for candidate in candidates:
        rule = candidate.rule | {"dry_run": True} if dry_run else candidate.rule
        item = yaml.safe_dump([rule], default_flow_style=None, sort_keys=False, allow_unicode=True, width=sys.maxsize)
        for line in (*_comments(candidate.findings), *item.splitlines()):
            yield f"{indent}  {line}"


def _comments(lines: Iterable[str]) -> Iterator[str]:
    return (f"# {printable(line)}".rstrip() for line in lines)


def _caveats(study: Study) -> Iterator[str]:
    decoder = study.sample.decoder
    yield from (f"Note: {note}." for note in decoder.notes())
    if decoder.unparsed:
        yield f"Some lines are not {decoder.expected}; they pass, and count as kept."
    if (tenants := len(study.sample.tenants)) > 1:
        yield f"The records of {tenants:,} tenants are measured as one. To keep them apart, add --by-tenant."


def _next_steps(study: Study, tenant: str | None, dry_run: bool) -> Iterator[str]:
    first, *others = study.candidates
    if "metadata" in others:
        saved = study.saved([first, "metadata"])
        yield f"With --pick {first},metadata the two rules save {saved:.1%}. Sizes are of compact JSON."
    run = ["sidecar", "run", "-c", "rules.yaml", "--tenant", tenant or first]
    if study.sample.decoder.given:
        run += ["--format", study.sample.decoder.given]
    if study.clock:
        run += ["--time-field", str(study.clock.path)]
        if study.clock.layout:
            run += ["--time-format", study.clock.layout]
    yield "Save this as rules.yaml. To measure a whole file:"
    yield f"  {shlex.join(run)} FILE > /dev/null"
    if not tenant:
        yield "To use a candidate, print it alone with --pick NAME --tenant YOURS."
    if not dry_run:
        yield "To watch a rule on live traffic before it drops anything, add --dry-run."
