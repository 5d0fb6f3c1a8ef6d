"""`fingerprint`: write a digest of some fields, equal to the one that Logstash's filter writes."""

import ipaddress
import unicodedata
import uuid
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Annotated, Any, Literal

from sidecar import kernel
from sidecar.chunk import UNREADABLE, Chunk, Record, array_header, jsonable, pack, raw, unpack
from sidecar.kernel.types import FingerprintSpec, Path
from sidecar.options.fields import FieldUse, key_uses
from sidecar.options.paths import FieldPath, TargetPath
from sidecar.options.values import doc
from sidecar.rules.base import Outcome, Rule, RuleOptions
from sidecar.rules.normalize import Normalize, masks_for

Method = Literal[
    "md5", "sha1", "sha256", "sha384", "sha512", "murmur3", "murmur3_128", "ipv4_network", "punctuation", "uuid"
]
_NOT_HASHES = ("ipv4_network", "punctuation", "uuid")


class Fingerprint(RuleOptions, frozen=True, kw_only=True, tag="fingerprint"):
    """Writes a digest of some fields into another."""

    fields: Annotated[tuple[FieldPath, ...], doc("The fields to hash. By default, every top-level field.")] = ()
    ignore: Annotated[tuple[TargetPath, ...], doc("The fields to leave out when hashing the whole record.")] = ()
    target: Annotated[TargetPath, doc("The field for the digest.")] = TargetPath((b"fingerprint",))
    method: Annotated[Method, doc("The hash function to use.")] = "sha256"
    key: Annotated[
        str | None, doc("A secret that makes the digest an HMAC. For `ipv4_network`, it is the prefix length.")
    ] = None
    base64: Annotated[bool, doc("Write base64 in place of hex.")] = False
    concatenate: Annotated[
        bool | None,
        doc(
            "Hash all of `fields` with their names, which is the default for several fields. With `false`, hash only "
            "the last one that is present."
        ),
    ] = None
    normalize: Normalize = ()

    def __post_init__(self) -> None:
        if self.fields and self.ignore:
            raise ValueError('give "fields" or "ignore", not both')
        if self.method == "ipv4_network" and self.key not in [str(bits) for bits in range(129)]:
            raise ValueError('ipv4_network needs the prefix length as its "key"')
        if self.method in ("ipv4_network", "punctuation") and (self.concatenate or not self.fields):
            raise ValueError(f'{self.method} needs "fields", and does not concatenate them')
        if (self.normalize or self.ignore) and self.method in _NOT_HASHES:
            option = "normalize" if self.normalize else "ignore"
            raise ValueError(f'{self.method} is not a digest of text, so "{option}" does not go with it')
        _ = self.masks

    @cached_property
    def masks(self) -> kernel.Masks | None:
        return masks_for(self.normalize)

    def uses(self) -> Iterator[FieldUse]:
        return key_uses("fields", self.fields)

    @property
    def overwrites(self) -> tuple[Path, ...]:
        return (self.target.steps,)

    def start(self, owner: str) -> Rule:
        return _Fingerprinter(self)


def _logstash_name(path: FieldPath) -> bytes:
    steps = [step if isinstance(step, bytes) else b"$TAG" if step is None else b"%d" % step for step in path.steps]
    return steps[0] if len(steps) == 1 else b"".join(b"[%b]" % step for step in steps)


def _text(value: object, masks: kernel.Masks | None, name: object = None) -> bytes:
    """`name` is that of the field that holds the value."""
    match value:
        case str():
            if masks is None or (isinstance(name, bytes) and masks.is_severity(name, raw(value))):
                return raw(value)
            return masks.apply(raw(value))
        case None:
            return b""
        case bool():
            return b"true" if value else b"false"
        case int() | float():
            return repr(value).encode()
        case list():
            return b"|".join(_text(item, masks) for item in value)
        case dict():
            return _joined(_member_texts(value, masks))
    return raw(str(jsonable(value)))


def _member_texts(members: dict[Any, Any], masks: kernel.Masks | None) -> dict[Any, bytes]:
    return {key: _text(value, masks, raw(str(key))) for key, value in members.items()}


def _joined(texts: dict[Any, bytes]) -> bytes:
    return b"|".join(b"%b|%b" % pair for pair in sorted((raw(str(key)), text) for key, text in texts.items()))


class _Fingerprinter(Rule):
    """The kernel hashes ordinary records. This class handles the other methods, and values that JSON does not have."""

    edits = True

    def __init__(self, options: Fingerprint) -> None:
        self._options = options
        self._masks = options.masks
        several = len(options.fields) > 1 and options.method not in ("ipv4_network", "punctuation")
        self._concatenate = several if options.concatenate is None else options.concatenate
        by_name = self._concatenate or options.method == "punctuation"
        self._paths = sorted(options.fields, key=_logstash_name) if by_name else options.fields
        self._names = [_logstash_name(path) for path in self._paths]
        self._hasher = None
        if options.method not in _NOT_HASHES:
            steps, names = tuple(path.steps for path in self._paths), tuple(self._names) if self._concatenate else ()
            key = None if options.key is None else options.key.encode()
            spec = FingerprintSpec(steps, names, options.target.steps, options.method, key, options.base64)
            self._hasher = kernel.Fingerprinter(spec, self._masks)

    def edit(self, chunk: Chunk) -> Outcome:
        view, left, missing, errors = chunk, b"\1" * len(chunk), 0, 0
        for path in self._options.ignore:
            view = view.remove(path.steps)
        if self._hasher:
            chunk, left, missing, errors = self._hasher.write(chunk, view)
        if 1 not in left:
            return Outcome(chunk, missing=missing, errors=errors)
        view = view.take(left)
        columns = [view.read(path.steps) for path in self._paths]
        rows: Iterable[Any] = zip(*columns, strict=True) if columns else view.records()
        results: list[bytes | None] = [None] * len(chunk)
        for index, row in zip((index for index, is_left in enumerate(left) if is_left), rows, strict=True):
            try:
                results[index] = self._of_values(row) if self._paths else self._of_all(row)
                missing += results[index] is None
            except UNREADABLE:
                errors += 1
        edited, unwritten = chunk.write(self._options.target.steps, results)
        return Outcome(edited, missing=missing, errors=errors + unwritten)

    def _of_all(self, record: Record) -> bytes:
        """The context identifies the record's source, so it is never masked."""
        context = unpack(record.origin.context) if record.origin.context else {}
        texts = _member_texts(context, None) | _member_texts(unpack(record.body), self._masks)
        return self._digest(b"|%b|" % _joined(texts) if texts else b"|")

    def _of_values(self, values: tuple[bytes | None, ...]) -> bytes | None:
        if self._options.method == "uuid":
            return self._digest(b"")
        if not any(values):
            return None
        named = [(value, path.steps[-1]) for value, path in zip(values, self._paths, strict=True)]
        if self._concatenate:
            texts = (_text(unpack(value), self._masks, name) if value else b"" for value, name in named)
            return self._digest(b"".join(b"|%b|%b" % pair for pair in zip(self._names, texts, strict=True)) + b"|")
        value, name = next((unpack(value), name) for value, name in reversed(named) if value)
        if self._options.method == "punctuation":
            if not isinstance(value, str):
                raise TypeError("punctuation takes a string")
            return pack("".join(char for char in value if unicodedata.category(char)[0] in "PS"))
        if isinstance(value, list):
            return array_header(len(value)) + b"".join(map(self._of_one, value))
        return self._of_one(value, name)

    def _of_one(self, value: object, name: object = None) -> bytes:
        method = self._options.method
        if type(value) is int and method.startswith("murmur3"):
            width = 4 if method == "murmur3_128" and -(2**31) <= value < 2**31 else 8
            return self._digest((value % 256**width).to_bytes(width, "little"))
        return self._digest(_text(value, self._masks, name))

    def _digest(self, text: bytes) -> bytes:
        """The result is msgpack."""
        if self._hasher:
            return self._hasher.digest(text)
        if self._options.method == "uuid":
            return pack(str(uuid.uuid4()))
        return pack(str(ipaddress.ip_network(f"{text.decode()}/{self._options.key}", strict=False).network_address))
