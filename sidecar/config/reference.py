"""Writes the option reference and the JSON Schema from the types: `python -m sidecar.config.reference [FOLDER]`."""

import inspect
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import msgspec
from msgspec import inspect as types

from sidecar.config.options import Config
from sidecar.options.paths import FieldPath, TargetPath
from sidecar.options.values import Address, Duration, File, Size
from sidecar.rules.base import RuleOptions

_VALUES = {Duration: "duration", Size: "size", FieldPath: "path", TargetPath: "field", Address: "address", File: "file"}
_WORDS = {types.BoolType: "true or false", types.StrType: "text", types.AnyType: "any value", types.FloatType: "number"}
_NO_REAL_BOUND = 2**31 - 1
_HEADINGS = {  # A rule needs no entry here, because its heading is its type.
    "Config": "Top level",
    "Listen": "Listeners",
    "ListenerOptions": "Processor listener",
    "AdminOptions": "Admin listener",
    "ForwardListenerOptions": "Forward listener",
    "VectorListenerOptions": "Vector listener",
    "OtlpListenerOptions": "OTLP listener",
    "ForwardOutputOptions": "Forward next hop",
    "CallOutputOptions": "Vector next hop",
    "OtlpOutputOptions": "OTLP next hop",
    "ServerTls": "TLS for a listener",
    "ClientTls": "TLS for a next hop",
    "Proxy": "Proxy for the web pages",
    "OwnMask": "Custom mask",
    "Case": "Test case",
    "Step": "Test input",
}

_VARIABLE = r"\$\{|"  # A pattern that starts with this also accepts any text with a ${VAR} in it.
_PATTERNS: dict[type, str] = {
    Duration: r"^\s*[\d.]+\s*$|^\s*([\d.]+\s*[nNuUµμmMsShHdDwW][A-Za-z]*[\s,]*)+$",
    Size: r"^\s*[\d_.]+\s*([KkMmGgTt][Ii]?)?([Bb]([Yy][Tt][Ee][Ss]?)?)?\s*$",
    Address: r"^\s*unix:|:\d+\s*$",
}

_INTRODUCTION = """\
# Options

<!-- Written by `python -m sidecar.config.reference`. Change the types, not this file. -->

This page lists every option of the configuration file. [Rules](reference/rules.md) explains what the rules do.

- An unknown option is an error. `sidecar check -c CONFIG` tells you where it is.
- You can write a single item in place of a list: `fields: log` means `fields: [log]`.
- `${VAR}` and `${VAR:-fallback}` in a value are replaced from the environment, except under `tests`. Write `$${VAR}`
  to get the text `${VAR}`.
- Your editor can complete and check options with [config.schema.json](config.schema.json). For the YAML language
  server, start your file with `# yaml-language-server: $schema=PATH/config.schema.json`. Only `sidecar check` finds
  options that conflict with each other.
"""


def pages() -> dict[str, str]:
    """Returns the content of each generated file, by its name."""
    return {
        "options.md": "\n".join(_reference()) + "\n",
        "config.schema.json": json.dumps(schema(), indent=2, ensure_ascii=False) + "\n",
    }


def schema() -> dict[str, Any]:
    """Returns msgspec's JSON Schema of the configuration, widened to accept the shorthand that the loader accepts."""
    # msgspec has no hook for encoding a default of a custom type, such as a Size, and fails on one.
    with mock.patch("msgspec._json_schema.to_builtins", partial(msgspec.to_builtins, enc_hook=str)):
        strict = msgspec.json.schema(Config, schema_hook=_custom_schema)
    widened = json.loads(json.dumps(strict), object_hook=_widen)
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "dedup-sidecar", **widened}


def _custom_schema(cls: type) -> dict[str, Any]:
    lowest = {"exclusiveMinimum" if cls is Duration else "minimum": 0} if issubclass(cls, int) else {}
    kinds = ["string"] if cls is Address else ["string", "number"]
    return {"type": kinds, "pattern": _VARIABLE + _PATTERNS.get(cls, "."), **lowest}


def _widen(node: dict[str, Any]) -> dict[str, Any]:
    """Makes one node of the schema accept `${VAR}`, quoted numbers, words in any case, and one item for a list."""
    match node:
        case {"type": "array", **rest}:
            item = rest.pop("items", {})
            return {**rest, "if": {"type": ["array", "null"]}, "then": {"items": item}, "else": item}
        case {"required": ["type", "address"]}:  # a next hop's type has a default
            return node | {"required": ["address"]}
        case {"type": "object"} if not node.get("required"):
            return node | {"type": ["object", "null"]}
        case {"type": "integer" | "number" as kind}:
            return node | {"type": [kind, "string"], "pattern": _VARIABLE + r"^-?\d[\d.eE+-]*$"}
        case {"type": "boolean"}:
            return node | _any_case(["true", "false", "yes", "no", "on", "off"]) | {"type": ["boolean", "string"]}
        case {"type": "string", "pattern": pattern}:
            return node | {"type": ["string", "integer"], "pattern": _VARIABLE + pattern}
        case {"type": "string"}:
            return node | {"type": ["string", "integer"]}
        case {"enum": list(words), **rest}:
            return {**rest, "anyOf": [{"enum": words + [None] * ("null" in words)}, _any_case(words)]}
    return node


def _any_case(words: Iterable[str]) -> dict[str, Any]:
    spelled = ("".join(f"[{c}{c.upper()}]" if c.isalpha() else c for c in word) for word in words)
    return {"type": "string", "pattern": f"{_VARIABLE}^({'|'.join(spelled)})$"}


def _reference() -> Iterator[str]:
    yield from (_INTRODUCTION, "## Values", "", "| value | how to write it |", "|---|---|")
    yield from (f"| {name} | {_cell(_summary(cls))} |" for cls, name in _VALUES.items())
    groups: dict[type, tuple[types.StructType, list[str]]] = {}
    _collect(types.type_info(Config), "", groups)
    common = types.type_info(RuleOptions)
    assert isinstance(common, types.StructType)
    told_common = False
    for group, places in groups.values():
        is_rule = issubclass(group.cls, RuleOptions)
        if is_rule and not told_common:
            told_common = True
            yield from _section(
                "Every rule", "`type` chooses the kind of rule. All rules take these options.", common.fields
            )
        own = [field for field in group.fields if not (is_rule and field.name in RuleOptions.__struct_fields__)]
        where = ", ".join(f"`{place}`" for place in places if place and not is_rule)
        yield from _section(
            _title(group), _summary(group.cls) + f" Write these options under {where}." * bool(where), own
        )


def _collect(kind: types.Type, place: str, groups: dict[type, tuple[types.StructType, list[str]]]) -> None:
    """Adds each group of options under `kind` to `groups`, with the places in the file where the group is written."""
    match kind := _described(kind)[0]:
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
    return _HEADINGS.get(group.cls.__name__) or str(group.tag or group.cls.__name__)


def _section(title: str, about: str, fields: Sequence[types.Field]) -> Iterator[str]:
    yield from ("", f"## {title}", "", about, "", "| option | value | default | meaning |", "|---|---|---|---|")
    for field in fields:
        has_default = isinstance(field.default, int | float | str | FieldPath) and field.default != ""
        shown = f"`{json.dumps(field.default) if isinstance(field.default, bool) else field.default!s}`" * has_default
        cells = f"`{field.encode_name}`", _value(field.type), "required" if field.required else shown
        yield f"| {' | '.join(cells)} | {_cell(_described(field.type)[1])} |"


def _value(kind: types.Type) -> str:
    match kind := _described(kind)[0]:
        case types.UnionType():
            return " or ".join(_value(member) for member in kind.types if not isinstance(member, types.NoneType))
        case types.VarTupleType():
            return f"list of {_value(kind.item_type)}"
        case types.DictType():
            return f"map of {_value(kind.value_type)}"
        case types.StructType():
            return f"[{_title(kind)}](#{_title(kind).lower().replace(' ', '-')})"
        case types.LiteralType():
            return ", ".join(f"`{value}`" for value in kind.values)
        case types.CustomType():
            return _VALUES[kind.cls]
        case types.IntType():
            upper = "" if kind.le in (None, _NO_REAL_BOUND) else f" to {kind.le}"
            return "whole number" + ("" if kind.ge is None else f" from {kind.ge}") + upper
    return _WORDS[type(kind)]


def _described(kind: types.Type) -> tuple[types.Type, str]:
    """Splits an annotated type into the plain type and its description."""
    if isinstance(kind, types.Metadata):
        return kind.type, (kind.extra_json_schema or {}).get("description", "")
    return kind, ""


def _summary(cls: type) -> str:
    return " ".join((inspect.getdoc(cls) or "").split())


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
