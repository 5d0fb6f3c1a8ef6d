"""A JSON Schema of the configuration, for editors. It takes every spelling that the loader does.

What only the loader can know (options that conflict, a pattern's syntax, a file) is left to `sidecar check`.
"""

import inspect
import re
from collections.abc import Iterable
from typing import Any

from msgspec import inspect as types

from sidecar.config.options import Config
from sidecar.options.paths import FieldPath
from sidecar.options.values import Address, Duration, Size

Schema = dict[str, Any]

_VARIABLE: Schema = {"type": "string", "pattern": r"\$\{[A-Za-z_]"}
_CUSTOM: dict[type, Schema] = {
    Duration: {
        "type": ["string", "number"],
        "exclusiveMinimum": 0,
        "pattern": r"\$\{|^\s*[\d.]+\s*$|^\s*([\d.]+\s*[nNuUµμmMsShHdDwW][A-Za-z]*[\s,]*)+$",
        "examples": ["500ms", "60s", "1h30m"],
    },
    Size: {
        "type": ["string", "number"],
        "minimum": 0,
        "pattern": r"\$\{|^\s*[\d_.]+\s*([KkMmGgTt][Ii]?)?([Bb]([Yy][Tt][Ee][Ss]?)?)?\s*$",
        "examples": ["10KB", "16MiB"],
    },
    Address: {"type": "string", "pattern": r"\$\{|^\s*unix:|:\d+\s*$", "examples": ["127.0.0.1:24224"]},
}


def described(kind: types.Type) -> tuple[types.Type, str]:
    """A type without its annotation, and the description in that."""
    if isinstance(kind, types.Metadata):
        return kind.type, (kind.extra_json_schema or {}).get("description", "")
    return kind, ""


def summary(cls: type) -> str:
    return " ".join((inspect.getdoc(cls) or "").split())


def plain_default(field: types.Field) -> Any:
    """As it would be written; None if there is none worth writing."""
    value = field.default
    if isinstance(value, Duration | Size | FieldPath):
        return str(value)
    return value if isinstance(value, bool | int | float | str) and value != "" else None


def schema() -> Schema:
    definitions: Schema = {}
    _of(types.type_info(Config), definitions)
    top = definitions.pop(Config.__name__)
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "dedup-sidecar",
        **top,
        "definitions": definitions,
    }


def _any_case(words: Iterable[object]) -> Schema:
    spelled = ("".join(f"[{c}{c.upper()}]" if c.isalpha() else re.escape(c) for c in str(word)) for word in words)
    return {"type": "string", "pattern": f"^({'|'.join(spelled)})$"}


def _of(kind: types.Type, definitions: Schema) -> Schema:
    match kind := described(kind)[0]:
        case types.AnyType():
            return {}
        case types.NoneType():
            return {"type": "null"}
        case types.UnionType():
            return _union(kind, definitions)
        case types.StructType():
            if kind.cls.__name__ not in definitions:
                definitions[kind.cls.__name__] = {}  # a condition holds conditions
                definitions[kind.cls.__name__] = _struct(kind, definitions)
            return {"$ref": f"#/definitions/{kind.cls.__name__}"}
        case types.DictType():
            return {"type": ["object", "null"], "additionalProperties": _of(kind.value_type, definitions)}
        case types.VarTupleType():
            item = _of(kind.item_type, definitions)
            return {"if": {"type": ["array", "null"]}, "then": {"items": item}, "else": item}
        case types.CustomType():
            return _CUSTOM.get(kind.cls) or {"type": ["string", "number"], "minLength": 1}
        case types.LiteralType():
            choices = [*kind.values, *[None] * ("null" in kind.values)]
            return {"anyOf": [{"enum": choices}, _any_case(kind.values), _VARIABLE]}
        case types.BoolType():
            return {"anyOf": [{"type": "boolean"}, _any_case(["true", "false", "yes", "no", "on", "off"]), _VARIABLE]}
        case types.StrType():
            limits = {"minLength": kind.min_length, "pattern": kind.pattern and rf"\$\{{|{kind.pattern}"}
            return {"type": ["string", "integer"], **{name: limit for name, limit in limits.items() if limit}}
        case types.IntType() | types.FloatType():
            bounds = {name: bound for name, bound in (("minimum", kind.ge), ("maximum", kind.le)) if bound is not None}
            number = "integer" if isinstance(kind, types.IntType) else "number"
            return {"type": [number, "string"], **bounds, "pattern": r"\$\{|^-?\d[\d.eE+-]*$"}
    raise TypeError(kind)


def _union(union: types.UnionType, definitions: Schema) -> Schema:
    """Rules are told apart by `type`, so that an editor reports the fault in the rule that was meant."""
    tagged = {m.tag: _of(m, definitions) for m in union.types if isinstance(m, types.StructType) and m.tag}
    if not tagged:
        return {"anyOf": [_of(member, definitions) for member in union.types]}
    return {
        "type": "object",
        "required": ["type"],
        "properties": {"type": {"anyOf": [{"enum": list(tagged)}, _any_case(tagged)]}},
        "allOf": [
            {"if": {"required": ["type"], "properties": {"type": _any_case([tag])}}, "then": rule}
            for tag, rule in tagged.items()
        ],
    }


def _struct(kind: types.StructType, definitions: Schema) -> Schema:
    properties: Schema = {kind.tag_field: {"description": summary(kind.cls)}} if kind.tag_field else {}
    for field in kind.fields:
        body = _of(field.type, definitions)
        notes = {"description": described(field.type)[1], "default": plain_default(field)}
        properties[field.encode_name] = {
            **{name: note for name, note in notes.items() if note is not None},
            **({"allOf": [body]} if "$ref" in body else body),  # this draft ignores what stands beside a $ref
        }
    required = [field.encode_name for field in kind.fields if field.required]
    return {
        "description": summary(kind.cls),
        "type": "object" if required else ["object", "null"],
        "properties": properties,
        **({"required": required} if required else {}),
        "additionalProperties": False,
    }
