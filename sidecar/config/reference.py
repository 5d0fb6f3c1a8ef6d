"""Writes the option reference and the JSON Schema from the types: `python -m sidecar.config.reference [FOLDER]`."""

import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec import inspect as types

from sidecar.config.options import Config
from sidecar.config.schema import described, plain_default, schema, summary
from sidecar.options.paths import FieldPath, TargetPath
from sidecar.options.values import Address, Duration, File, Size
from sidecar.rules.base import RuleOptions

_VALUES = {Duration: "duration", Size: "size", FieldPath: "path", TargetPath: "field", Address: "address", File: "file"}
_WORDS = {types.BoolType: "true or false", types.StrType: "text", types.AnyType: "any value", types.FloatType: "number"}
_NO_REAL_BOUND = 2**31 - 1

_INTRODUCTION = """\
# Options

<!-- Written by `python -m sidecar.config.reference`. Change the types, not this file. -->

Every option of the configuration. [rules.md](rules.md) explains what the rules do.

- An unknown option is an error. `sidecar check -c CONFIG` names its place.
- Where a list is wanted, a single item may stand for it.
- `${VAR}` and `${VAR:-fallback}` expand in values, except under `tests`. `$${VAR}` is the text `${VAR}`.
- [config.schema.json](config.schema.json) gives editors completion and checks. For the YAML language server, start a
  file with `# yaml-language-server: $schema=PATH/config.schema.json`. It does not know which options conflict.
"""


def pages() -> dict[str, str]:
    """The content of each file, by name."""
    return {
        "options.md": "\n".join(_reference()) + "\n",
        "config.schema.json": json.dumps(schema(), indent=2, ensure_ascii=False) + "\n",
    }


def _reference() -> Iterator[str]:
    yield from (_INTRODUCTION, "## Values", "", "| value | spelling |", "|---|---|")
    yield from (f"| {name} | {_cell(summary(cls))} |" for cls, name in _VALUES.items())
    groups: dict[type, tuple[types.StructType, list[str]]] = {}
    _collect(types.type_info(Config), "", groups)
    common = types.type_info(RuleOptions)
    assert isinstance(common, types.StructType)
    told_common = False
    for group, places in groups.values():
        if group.tag and not told_common:
            told_common = True
            yield from _section("Every rule", "`type` chooses the rule. All of them take these.", common.fields)
        own = [field for field in group.fields if not (group.tag and field.name in RuleOptions.__struct_fields__)]
        where = ", ".join(f"`{place}`" for place in places if place and not group.tag)
        yield from _section(_title(group), summary(group.cls) + f" Under {where}." * bool(where), own)


def _collect(kind: types.Type, place: str, groups: dict[type, tuple[types.StructType, list[str]]]) -> None:
    """Each group of options, in the order met, with the places where it is written."""
    match kind := described(kind)[0]:
        case types.UnionType():
            for member in kind.types:
                _collect(member, place, groups)
        case types.VarTupleType():
            _collect(kind.item_type, place, groups)
        case types.DictType():
            _collect(kind.value_type, f"{place}.NAME", groups)
        case types.StructType():
            known = kind.cls in groups
            places = groups.setdefault(kind.cls, (kind, []))[1]
            places += [] if place in places else [place]
            for field in () if known else kind.fields:
                _collect(field.type, f"{place}.{field.encode_name}".removeprefix("."), groups)


def _title(group: types.StructType) -> str:
    return str(group.tag or group.cls.__name__)


def _section(title: str, about: str, fields: Sequence[types.Field]) -> Iterator[str]:
    yield from ("", f"## {title}", "", about, "", "| option | value | default | meaning |", "|---|---|---|---|")
    for field in fields:
        default = plain_default(field)
        shown = "" if default is None else f"`{default if isinstance(default, str) else json.dumps(default)}`"
        cells = f"`{field.encode_name}`", _value(field.type), "required" if field.required else shown
        yield f"| {' | '.join(cells)} | {_cell(described(field.type)[1])} |"


def _value(kind: types.Type) -> str:
    match kind := described(kind)[0]:
        case types.UnionType():
            return " or ".join(_value(member) for member in kind.types if not isinstance(member, types.NoneType))
        case types.VarTupleType():
            return f"list of {_value(kind.item_type)}"
        case types.DictType():
            return f"map of {_value(kind.value_type)}"
        case types.StructType():
            return f"[{_title(kind)}](#{_title(kind).lower()})"
        case types.LiteralType():
            return ", ".join(f"`{value}`" for value in kind.values)
        case types.CustomType():
            return _VALUES[kind.cls]
        case types.IntType():
            upper = "" if kind.le in (None, _NO_REAL_BOUND) else f" to {kind.le}"
            return "whole number" + ("" if kind.ge is None else f" from {kind.ge}") + upper
    return _WORDS[type(kind)]


def _cell(text: str) -> str:
    return text.replace("|", "\\|")


def main(folder: Path) -> None:
    try:
        for name, content in pages().items():
            (folder / name).write_text(content, encoding="utf-8")
    except OSError as error:
        sys.exit(f"{error.filename}: {error.strerror}")


if __name__ == "__main__":
    main(Path(sys.argv[1] if len(sys.argv) > 1 else "docs"))
