"""Writes a team file for each tenant. It goes into git, so it quotes no value from the sample."""

import os
from collections.abc import Iterator
from pathlib import Path

from sidecar.errors import SidecarError
from sidecar.offline.suggest.advice import team_file
from sidecar.offline.suggest.study import Study
from sidecar.text import table

_SUFFIXES = (".yaml", ".yml", ".json")  # the server reads any of these as the tenant's file
_LONGEST_BYTES = 250  # With its suffix, that is the longest file name on most systems.


class TeamFiles:
    def __init__(self, folder: Path, dry_run: bool) -> None:
        self._folder, self._dry_run = folder, dry_run
        self._rows: list[tuple[str, ...]] = []
        self._untimed = 0  # tenants
        self._removes = False

    def write(self, name: str, study: Study) -> None:
        saved = study.saved(study.candidates)
        by_repeats = study.saved(study.candidates.keys() - {"metadata"})
        _create(self._folder / f"{name}.yaml", "\n".join(team_file(study, saved, self._dry_run)) + "\n")
        rules = ", ".join(study.candidates) or "none"
        self._rows.append((name, rules, f"{study.records:,}", f"{saved:.1%}", f"{by_repeats:.1%}"))
        if study.untimed:
            self._untimed += 1
        self._removes |= "metadata" in study.candidates

    def overview(self) -> Iterator[str]:
        if not self._rows:
            return
        yield from table([("tenant", "rules", "records", "bytes saved", "by dropping repeats alone"), *self._rows], 2)
        if self._untimed:
            yield f"Records with no time flatter the savings of {self._untimed:,} of these tenants. See --time-field."
        if self._removes:
            yield "A removed field cannot be recalled. To keep the metadata, run this again with --pick condense."
        yield f"The files are in {self._folder}."


def why_not(folder: Path, name: str) -> str | None:
    """Says why this tenant cannot get a new file in the folder, if it cannot."""
    if not name.isprintable() or name != name.strip() or name.startswith((".", "(")) or set(name) & set("/\\*?"):
        return "a file cannot have its name; give it an entry under `tenants` instead"
    if len(os.fsencode(name)) > _LONGEST_BYTES:
        return "its name is too long for a file"
    files = (folder / f"{name}{suffix}" for suffix in _SUFFIXES)
    return next((f"{file} exists; remove it, or give another --out" for file in files if os.path.lexists(file)), None)


def _create(path: Path, text: str) -> None:
    """Never replaces a file, follows a link, or leaves half a file."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("x", encoding="utf-8")
        try:
            with file:
                file.write(text)
        except BaseException:
            path.unlink()
            raise
    except OSError as error:
        raise SidecarError(f"cannot write {path}: {error.strerror}") from None
