"""Writes a team file for each tenant. It goes into git, so it quotes no value from the sample."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from sidecar.errors import SidecarError
from sidecar.offline.suggest.advice import about, findings, removal_findings, why_unsafe
from sidecar.offline.suggest.metadata import METADATA, saved_share
from sidecar.offline.suggest.study import Study
from sidecar.offline.suggest.yaml_text import comments, rule_item
from sidecar.text import table

_SUFFIXES = (".yaml", ".yml", ".json")  # the server reads any of these as the tenant's file
_LONGEST_BYTES = 250  # With its suffix, that is the longest file name on most systems.


class Team(NamedTuple):
    text: str
    records: int
    candidates: list[str]
    saved: float  # the share of bytes, by all its rules
    saved_by_repeats: float
    untimed: bool


def team(study: Study, with_metadata: bool, dry_run: bool) -> Team:
    """`study` has measured at most one candidate."""
    removal, picked = study.removal if with_metadata else None, next(iter(study.suggestions), None)
    named = {picked.name: picked.rule} if picked else {}
    saved = by_repeats = saved_share(list(named.values()), study.sample.chunks) if picked else 0
    if removal:
        named[METADATA] = removal.rule
        saved = saved_share(list(named.values()), study.sample.chunks) if picked else removal.saved
    rules = [rule | ({"dry_run": True} if dry_run else {}) for rule in named.values()]
    lines = [*comments(about(study))]
    lines += comments(map(why_unsafe, study.unsafe))
    if rules:
        lines += [*comments([f"These rules save {saved:.1%} of the bytes, as compact JSON."]), "rules:"]
    else:
        lines += [*comments(["No rule is proposed, so every record passes."]), "rules: []"]
    if picked:
        lines += [*comments(findings(study, picked), "  "), *rule_item(rules[0], "  ")]
    if removal:
        lines += [*comments(removal_findings(removal), "  "), *rule_item(rules[-1], "  ")]
    return Team("\n".join(lines) + "\n", study.records, list(named), saved, by_repeats, study.untimed > 0)


def why_not(folder: Path, name: str) -> str | None:
    """Says why this tenant cannot get a new file in the folder, if it cannot."""
    if not name.isprintable() or name != name.strip() or name.startswith((".", "(")) or set(name) & set("/\\*?"):
        return "a file cannot have its name; give it an entry under `tenants` instead"
    if len(os.fsencode(name)) > _LONGEST_BYTES:
        return "its name is too long for a file"
    files = (folder / f"{name}{suffix}" for suffix in _SUFFIXES)
    return next((f"{file} exists; remove it, or give another --out" for file in files if os.path.lexists(file)), None)


def write(folder: Path, name: str, text: str) -> None:
    """Never replaces a file, follows a link, or leaves half a file."""
    path = folder / f"{name}.yaml"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        file = path.open("x", encoding="utf-8")
        try:
            with file:
                file.write(text)
        except BaseException:
            path.unlink()
            raise
    except OSError as error:
        raise SidecarError(f"cannot write {path}: {error.strerror}") from None


def overview(teams: dict[str, Team]) -> Iterator[str]:
    rows: list[tuple[str, ...]] = [("tenant", "rules", "records", "bytes saved", "by dropping repeats alone")]
    for name, each in teams.items():
        shares = f"{each.saved:.1%}", f"{each.saved_by_repeats:.1%}"
        rows.append((name, ", ".join(each.candidates) or "none", f"{each.records:,}", *shares))
    yield from table(rows, 2)
    if untimed := sum(each.untimed for each in teams.values()):
        yield f"Records with no time flatter the savings of {untimed:,} of these tenants. See --time-field."
    if any(METADATA in each.candidates for each in teams.values()):
        yield "A removed field cannot be recalled. To keep the metadata, run this again with --pick condense."
