"""Paths to the fields of a record, written in our own syntax, Fluent Bit's or Vector's."""

import re
from typing import Self

from sidecar.kernel.types import Path

MAX_STEPS = 32
MAX_TARGET_BYTES = 512  # a rule may write the names into every record
_NAME = r"""[^\s.\[\]"']+(?: +[^\s.\[\]"']+)*"""
_DOUBLE, _SINGLE = r'"((?:[^"\\]|\\.)*)"', r"'((?:[^']|'')*)'"
_STEP = re.compile(rf"\.({_NAME})|\.{_DOUBLE}|\.?\[\s*(?:{_DOUBLE}|{_SINGLE}|(\d{{1,9}}))\s*\]")
_LIKELY_MISTAKE = re.compile(r"^%|[*,\u2018\u2019\u201c\u201d]")  # these would match no field
_BETWEEN_COMMAS = re.compile(rf"(?:{_DOUBLE}|{_SINGLE}|[^,])+")


def listed(text: str) -> list[str]:
    """Splits the value of a flag such as `--fields a,b`. A comma inside quotes is part of a path."""
    return [item[0].strip() for item in _BETWEEN_COMMAS.finditer(text)]


def _step(found: re.Match[str]) -> bytes | int:
    name, dotted, double, single, index = found.groups()
    if name and _LIKELY_MISTAKE.search(name):
        raise ValueError(
            f"a path has no wildcards, %metadata or curly quotes, and a list needs brackets, as in [a, b]; "
            f'for a field of that very name, write ."{name}"'
        )
    if index is not None:
        return int(index)
    if single is not None:
        return single.replace("''", "'").encode()
    return (name or re.sub(r"\\(.)", r"\1", double if dotted is None else dotted)).encode()


class FieldPath:
    """`a.b`, `a[0]`, `a["x.y"]`, Fluent Bit's `$a['b']`, `$TAG` and `$TAG[1]`, or Vector's `.a."x.y"`."""

    def __init__(self, steps: Path) -> None:
        self.steps = steps

    @classmethod
    def parse(cls, value: object) -> Self:
        if isinstance(value, bool) or not isinstance(value, str | int):
            raise ValueError("expected a path such as kubernetes.pod_name")
        text = str(value).strip()
        if tag := re.fullmatch(r"\$TAG(?:\[(\d{1,4})\])?", text):
            return cls((None, int(tag[1])) if tag[1] else (None,))
        rest = text.removeprefix("$")
        rest = rest if rest.startswith((".", "[")) else "." + rest
        steps: list[bytes | int] = []
        at = 0
        while found := _STEP.match(rest, at):
            steps.append(_step(found))
            at = found.end()
        if at < len(rest) or not isinstance(steps[0], bytes):
            raise ValueError(f'"{text}" is not a path such as a.b, a[0] or a["x.y"]')
        if len(steps) > MAX_STEPS:
            raise ValueError(f"a path has at most {MAX_STEPS} steps")
        return cls(tuple(steps))

    @property
    def is_tag(self) -> bool:
        return self.steps[0] is None

    def overlaps(self, other: "FieldPath") -> bool:
        """Whether the paths are equal, or one lies inside the other."""
        return all(mine == theirs for mine, theirs in zip(self.steps, other.steps, strict=False))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, FieldPath) and self.steps == other.steps

    def __hash__(self) -> int:
        return hash(self.steps)

    def __str__(self) -> str:
        """Writes the path so that `parse` can read it back."""
        text = ""
        for step in self.steps:
            if not isinstance(step, bytes):
                text += "$TAG" if step is None else f"[{step}]"
            elif re.fullmatch(r"[\w@/-]+", name := step.decode(errors="replace")):
                text += f".{name}"
            else:
                text += '["' + name.replace("\\", "\\\\").replace('"', '\\"') + '"]'
        return text.removeprefix(".")


class TargetPath(FieldPath):
    """A path to a field of the record: any path but `$TAG`."""

    @classmethod
    def parse(cls, value: object) -> Self:
        path = super().parse(value)
        if path.is_tag:
            raise ValueError("the tag is not a field of the record")
        if sum(len(step) for step in path.steps if isinstance(step, bytes)) > MAX_TARGET_BYTES:
            raise ValueError(f"the names in this path may have at most {MAX_TARGET_BYTES} bytes")
        return path
