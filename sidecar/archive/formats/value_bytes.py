"""Encodes Arrow values of any type as byte strings that are equal only if the values are equal in every bit.

Arrow cannot hash lists or maps, and it treats NaN as unequal to NaN. Each string has a fixed or a stated length, so
joining the strings of two different rows never gives the same result. The order of a struct's fields does not matter.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

_BYTES = pa.large_binary()
_NOTHING, _NULL, _PRESENT = (pa.scalar(tag, _BYTES) for tag in (b"", b"\0", b"\1"))
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)


def value_bytes(values: Any) -> Any:
    if isinstance(values, pa.ChunkedArray):
        return pa.chunked_array([value_bytes(chunk) for chunk in values.chunks], _BYTES)
    kind = values.type
    if isinstance(kind, pa.BaseExtensionType):
        return value_bytes(values.storage)
    if pa.types.is_dictionary(kind):
        return value_bytes(values.dictionary_decode())
    if pa.types.is_null(kind) or not len(values):
        return pa.repeat(_NULL, len(values))
    return pc.if_else(values.is_valid(), joined(_PRESENT, *_parts(values)), _NULL)


def joined(*parts: Any) -> Any:
    return pc.binary_join_element_wise(*parts, _NOTHING)


def _parts(values: Any) -> list[Any]:
    kind = values.type
    if pa.types.is_struct(kind):
        by_name = sorted(zip(kind, values.flatten(), strict=True), key=lambda pair: pair[0].name)
        return [value_bytes(child) for _, child in by_name]
    if pa.types.is_map(kind):
        return _parts(values.view(pa.list_(pa.field("entries", pa.struct([kind.key_field, kind.item_field]), False))))
    if isinstance(kind, _LISTS):
        lengths = pc.list_value_length(values).fill_null(0).cast(pa.int64())
        offsets = np.concatenate(([0], np.cumsum(lengths.to_numpy())))
        items = pa.LargeListArray.from_arrays(offsets, value_bytes(values.flatten()))
        return [_fixed_width(lengths), pc.binary_join(items, _NOTHING)]
    if pa.types.is_boolean(kind):
        return [_fixed_width(values.cast(pa.uint8()))]
    if pa.types.is_primitive(kind) or isinstance(kind, pa.FixedSizeBinaryType):
        return [_fixed_width(values)]
    strings = values.cast(_BYTES)
    return [_fixed_width(pc.binary_length(strings)), strings]


def _fixed_width(values: Any) -> Any:
    return values.view(pa.binary(values.type.byte_width)).cast(_BYTES)
