"""`fingerprint`: write a digest of some fields, equal to the one that Logstash's filter writes."""

import ipaddress
import unicodedata
import uuid
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Literal

from sidecar import kernel
from sidecar.chunk import UNREADABLE, Chunk, pack, unpack
from sidecar.kernel.types import FingerprintSpec, Path
from sidecar.options.fields import FieldUse, key_uses
from sidecar.options.paths import FieldPath, TargetPath
from sidecar.options.values import doc
from sidecar.rules.base import Outcome
from sidecar.rules.edits import Editor
from sidecar.rules.normalize import Normalize, masks_for

Method = Literal[
    "md5", "sha1", "sha256", "sha384", "sha512", "murmur3", "murmur3_128", "ipv4_network", "punctuation", "uuid"
]
_NOT_HASHES = ("ipv4_network", "punctuation", "uuid")


class Fingerprint(Editor, frozen=True, kw_only=True, tag="fingerprint"):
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

    def edit(self, chunk: Chunk) -> Outcome:
        return self._method.edit(chunk)

    @cached_property
    def _method(self) -> "_Converter | _Hasher":
        return _Converter(self) if self.method in _NOT_HASHES else _Hasher(self)


def _logstash_name(path: FieldPath) -> bytes:
    steps = [step if isinstance(step, bytes) else b"$TAG" if step is None else b"%d" % step for step in path.steps]
    return steps[0] if len(steps) == 1 else b"".join(b"[%b]" % step for step in steps)


class _Hasher:
    def __init__(self, options: Fingerprint) -> None:
        self._ignore = options.ignore
        concatenate = len(options.fields) > 1 if options.concatenate is None else options.concatenate
        paths = sorted(options.fields, key=_logstash_name) if concatenate else options.fields
        names = tuple(map(_logstash_name, paths)) if concatenate else ()
        key = None if options.key is None else options.key.encode()
        fields = tuple(path.steps for path in paths)
        spec = FingerprintSpec(fields, names, options.target.steps, options.method, key, options.base64)
        self._fingerprinter = kernel.Fingerprinter(spec, options.masks)

    def edit(self, chunk: Chunk) -> Outcome:
        view = chunk
        for path in self._ignore:
            view = view.remove(path.steps)
        edited, missing, errors = self._fingerprinter.write(chunk, view)
        return Outcome(edited, missing=missing, errors=errors)


class _Converter:
    """The methods that hash nothing. All but `uuid` convert the last of the fields that is present."""

    def __init__(self, options: Fingerprint) -> None:
        self._options = options
        self._paths = sorted(options.fields, key=_logstash_name) if options.method == "punctuation" else options.fields

    def edit(self, chunk: Chunk) -> Outcome:
        target = self._options.target.steps
        if self._options.method == "uuid":
            edited, errors = chunk.write(target, [pack(str(uuid.uuid4())) for _ in range(len(chunk))])
            return Outcome(edited, errors=errors)
        results: list[bytes | None] = []
        missing = errors = 0
        for has_target, *values in zip(chunk.present(target), *(chunk.read(p.steps) for p in self._paths), strict=True):
            last = next(filter(None, reversed(values)), None)
            missing += last is None
            try:
                results.append(None if last is None else pack(self._convert(unpack(last))))
            except UNREADABLE:
                errors += 1
                results.append(pack(None) if has_target else None)  # the old value was meant to be hidden
        edited, unwritten = chunk.write(target, results)
        return Outcome(edited, missing=missing, errors=errors + unwritten)

    def _convert(self, value: object) -> object:
        if self._options.method == "ipv4_network":
            return [self._network(each) for each in value] if isinstance(value, list) else self._network(value)
        if not isinstance(value, str):
            raise TypeError("punctuation takes a string")
        return "".join(char for char in value if unicodedata.category(char)[0] in "PS")

    def _network(self, value: object) -> str:
        address = value.decode() if isinstance(value, bytes) else value
        return str(ipaddress.ip_network(f"{address}/{self._options.key}", strict=False).network_address)
