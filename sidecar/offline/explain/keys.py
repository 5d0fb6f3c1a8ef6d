"""Shows the key by which a rule compares one record with others."""

from collections.abc import Iterator

from sidecar import kernel
from sidecar.chunk import UNREADABLE, Chunk, pack, raw, show, unpack
from sidecar.kernel.types import NUMBER_MARK, PATTERN_MARK
from sidecar.offline.explain.conditions import found
from sidecar.rules.base import RuleOptions
from sidecar.rules.condense import Condense
from sidecar.rules.deduplicate import Deduplicate
from sidecar.rules.fingerprint import Fingerprint
from sidecar.rules.normalize import masks_for

_LONGEST = 400


def _masked(value: object, masks: kernel.Masks, name: object) -> object:
    if isinstance(value, dict):
        return {key: _masked(item, masks, raw(str(key))) for key, item in value.items()}
    if isinstance(value, list):
        return [_masked(item, masks, None) for item in value]
    if not isinstance(value, str) or (isinstance(name, bytes) and masks.is_severity(name, raw(value))):
        return value
    text = masks.apply(raw(value))[:_LONGEST]
    return b"".join(b"<number>" if c == NUMBER_MARK else b"<*>" if c >= PATTERN_MARK else bytes([c]) for c in text)


def _with_masks(value: bytes, masks: kernel.Masks, name: object = None) -> str:
    try:
        return show(pack(_masked(unpack(value), masks, name)), _LONGEST)
    except UNREADABLE:
        return "unreadable"


def key_lines(options: RuleOptions, chunk: Chunk) -> Iterator[str]:
    """The values that the rule reads from the chunk's one record, other than those of its conditions."""
    masks = masks_for(options.normalize) if isinstance(options, Deduplicate | Fingerprint) else None
    for use in options.uses():
        if use.option not in ("starts_when", "ends_when"):
            (value,) = chunk.read(use.path.steps)
            masked = f", and after masks {_with_masks(value, masks, use.path.steps[-1])}" if masks and value else ""
            label = "key" if use.option == "fields" and not isinstance(options, Condense) else use.option
            label = "key, in either direction" if label == "endpoints" else label
            yield f"{label}: {use} is {found(use.path, chunk)}{masked}"
    if isinstance(options, Deduplicate | Fingerprint):
        for path in options.ignore:
            yield f"ignore: {path} is {found(path, chunk)}"
    if isinstance(options, Deduplicate) and not (options.fields or options.endpoints):
        for path in options.ignore:
            chunk = chunk.remove(path.steps)
        body = chunk.record(0).body
        yield f"key: the whole record, {_with_masks(body, masks) if masks else show(body, _LONGEST)}"
