"""Converts plain values to typed options. An error gives the place, the problem and the closest valid spelling."""

import difflib
import functools
import re
from collections.abc import Callable, Iterable
from typing import Annotated, Any, TypeVar

import msgspec
from msgspec import inspect as types

from sidecar.config.documents import expand
from sidecar.options.patterns import pattern_budget
from sidecar.options.values import File
from sidecar.rules.copy import check_growth

T = TypeVar("T")
Place = tuple[str | int, ...]

MAX_PATTERN_BYTES = 1 << 30

_SWITCH = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}
_WORDS = {"`array`": "a list", "`object`": "a map", "`str`": "text", "`int`": "a whole number", "`float`": "a number"}
_WORDS |= {"`bool`": "true or false", "`null`": "nothing"}
_type_info: Callable[[Any], types.Type] = functools.cache(types.type_info)  # it takes longer than converting does


class OptionError(ValueError):
    def __init__(self, place: Place, problem: str) -> None:
        super().__init__(problem)
        self.place = place


def describe_place(place: Place, merged: dict[str, Any]) -> str:
    parts = []
    if place[:1] == ("tenants",) and len(place) > 1:
        name, place = place[1], place[2:]
        parts.append(f'tenant "{name}"')
        if place[:1] == ("rules",) and len(place) > 1:
            rules, index = merged["tenants"][name]["rules"], int(place[1])
            rule = rules[index] if isinstance(rules, list) else rules
            given = rule if isinstance(rule, dict) else {}
            kind = f" ({given['type']})" if "type" in given else ""
            parts.append(f'rule "{given["name"]}"' if "name" in given else f"rule {index + 1}{kind}")
            place = place[2:]
    if place:
        option = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in place)
        parts.append(f'option "{option[1:]}"')
    return ", ".join(parts)


def unknown(what: str, given: object, choices: Iterable[str]) -> str:
    near = difflib.get_close_matches(str(given).lower()[:100], list(choices), n=1)
    hint = f'did you mean "{near[0]}"?' if near else f"choose from {', '.join(choices)}"
    return f'unknown {what} "{given}"; {hint}'


def convert(value: object, kind: type[T], files: list[File] | None = None, pattern_bytes: int = MAX_PATTERN_BYTES) -> T:
    """Raises OptionError. The files that options name are added to `files`."""
    with pattern_budget(pattern_bytes):
        result: T = _build(value, _type_info(kind), (), [] if files is None else files)
    return result


def _build(value: Any, kind: types.Type, place: Place, files: list[File]) -> Any:
    try:
        return _dispatch(value, kind, place, files)
    except OptionError:
        raise
    except (ValueError, msgspec.ValidationError) as error:
        problem = re.sub(r"`\w+`", lambda word: _WORDS.get(word[0], word[0]), str(error))
        raise OptionError(place, problem.replace("Expected", "expected")) from None


def _dispatch(value: Any, kind: types.Type, place: Place, files: list[File]) -> Any:
    match kind:
        case types.Metadata():
            return _dispatch(value, kind.type, place, files)
        case types.UnionType():
            if value is None and kind.includes_none:
                return None
            usual_tag = place[-2] if place[-1:] == ("to",) else None  # a next hop speaks its listener's protocol
            return _dispatch(value, _pick(value, kind, usual_tag), place, files)
        case types.StructType():
            return _struct(_mapping(value), kind, place, files)
        case types.DictType():
            return {key: _build(item, kind.value_type, (*place, key), files) for key, item in _mapping(value).items()}
        case types.VarTupleType():
            if place[-1:] == ("match",) and isinstance(value, str) and "," in expand(value):
                raise ValueError("several names need brackets, as in [a, b]")
            items = value if isinstance(value, list) else [] if value is None else [value]
            built = tuple(_build(item, kind.item_type, (*place, index), files) for index, item in enumerate(items))
            if place[-1:] == ("rules",):
                check_growth(built)
            return built
    if isinstance(value, str) and "tests" not in place[2:3]:
        value = expand(value)
        value.encode()  # Raises for a lone surrogate, which an escape or the environment can hold.
    match kind:
        case types.AnyType():
            return value
        case types.CustomType():
            parsed = kind.cls.parse(value)  # type: ignore[attr-defined]
            if isinstance(parsed, File):
                files.append(parsed)
            return parsed
        case types.LiteralType():
            word = "null" if value is None else str(value).lower()
            if word not in kind.values:
                raise ValueError(unknown("value", value, [str(choice) for choice in kind.values]))
            return word
        case types.BoolType():
            return msgspec.convert(_SWITCH.get(str(value).lower(), value), bool)
        case types.StrType():
            text = str(value) if type(value) is int else value
            return msgspec.convert(text, _constrained(str, min_length=kind.min_length, pattern=kind.pattern))
        case types.IntType() | types.FloatType():
            base = int if isinstance(kind, types.IntType) else float
            return msgspec.convert(value, _constrained(base, ge=kind.ge, le=kind.le), strict=False)
    raise TypeError(kind)


def _constrained(base: Any, **constraints: Any) -> Any:
    return Annotated[base, msgspec.Meta(**constraints)]


def _mapping(value: object) -> dict[str, Any]:
    return msgspec.convert({} if value is None else value, dict[str, Any])


def _pick(value: object, union: types.UnionType, usual_tag: object) -> types.Type:
    """Chooses the member of a union that the value is meant for."""
    members = [member.type if isinstance(member, types.Metadata) else member for member in union.types]
    structs = [member for member in members if isinstance(member, types.StructType)]
    others = [member for member in members if not isinstance(member, types.StructType | types.NoneType)]
    if isinstance(value, str) and ":" in value and any(f.name == "address" for s in structs for f in s.fields):
        raise ValueError("an address goes inside the option, as in to: {address: ...}")
    words = [member for member in others if isinstance(member, types.LiteralType)]
    if words and isinstance(value, str) and not expand(value).strip().isdigit():  # `errors` takes a word or a number
        return words[0]
    if others and not (structs and isinstance(value, dict)):  # `merge` takes a map or a word
        return others[-1] if isinstance(value, str) and isinstance(others[0], types.DictType) else others[0]
    tagged = {str(struct.tag): struct for struct in structs if struct.tag}
    if not tagged:
        return structs[0]
    tag = _mapping(value).get("type", usual_tag)
    if tag is None:
        raise ValueError(f'"type" is missing; choose from {", ".join(tagged)}')
    if str(tag).lower() not in tagged:
        raise ValueError(unknown("type", tag, tagged))
    chosen = tagged[str(tag).lower()]
    for name in _mapping(value).keys() - _names(chosen) if usual_tag else ():
        if owners := [each for each, struct in tagged.items() if name in _names(struct)]:
            raise ValueError(f'"{name}" is for another kind of next hop; to use it, set "type: {owners[-1]}"')
    return chosen


def _names(struct: types.StructType) -> set[str]:
    return {field.encode_name for field in struct.fields}


def _struct(value: dict[str, Any], kind: types.StructType, place: Place, files: list[File]) -> Any:
    fields = {field.encode_name: field for field in kind.fields}
    for name in value:
        if name not in fields and name != kind.tag_field:
            raise OptionError(place, unknown("option", name, fields))
    for name, field in fields.items():
        if field.required and name not in value:
            raise ValueError(f'"{name}" is missing')
    given = {name: field for name, field in fields.items() if name in value}
    return kind.cls(
        **{field.name: _build(value[name], field.type, (*place, name), files) for name, field in given.items()}
    )
