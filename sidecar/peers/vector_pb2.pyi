from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Batch(_message.Message):
    __slots__ = ("events",)
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    events: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, events: _Optional[_Iterable[bytes]] = ...) -> None: ...

class Event(_message.Message):
    __slots__ = ("log", "metric", "trace")
    LOG_FIELD_NUMBER: _ClassVar[int]
    METRIC_FIELD_NUMBER: _ClassVar[int]
    TRACE_FIELD_NUMBER: _ClassVar[int]
    log: Log
    metric: bytes
    trace: bytes
    def __init__(self, log: _Optional[_Union[Log, _Mapping]] = ..., metric: _Optional[bytes] = ..., trace: _Optional[bytes] = ...) -> None: ...

class Log(_message.Message):
    __slots__ = ("fields", "value", "metadata_full")
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    METADATA_FULL_FIELD_NUMBER: _ClassVar[int]
    fields: _containers.RepeatedCompositeFieldContainer[Field]
    value: Value
    metadata_full: Metadata
    def __init__(self, fields: _Optional[_Iterable[_Union[Field, _Mapping]]] = ..., value: _Optional[_Union[Value, _Mapping]] = ..., metadata_full: _Optional[_Union[Metadata, _Mapping]] = ...) -> None: ...

class Metric(_message.Message):
    __slots__ = ("name", "timestamp", "tags", "kind", "namespace", "interval_ms", "counter", "gauge", "set", "distribution_1", "distribution_2", "histogram_1", "histogram_2", "histogram_3", "summary_1", "summary_2", "summary_3", "sketch")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        incremental: _ClassVar[Metric.Kind]
        absolute: _ClassVar[Metric.Kind]
    incremental: Metric.Kind
    absolute: Metric.Kind
    class TagsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class Number(_message.Message):
        __slots__ = ("value",)
        VALUE_FIELD_NUMBER: _ClassVar[int]
        value: float
        def __init__(self, value: _Optional[float] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    TIMESTAMP_FIELD_NUMBER: _ClassVar[int]
    TAGS_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    NAMESPACE_FIELD_NUMBER: _ClassVar[int]
    INTERVAL_MS_FIELD_NUMBER: _ClassVar[int]
    COUNTER_FIELD_NUMBER: _ClassVar[int]
    GAUGE_FIELD_NUMBER: _ClassVar[int]
    SET_FIELD_NUMBER: _ClassVar[int]
    DISTRIBUTION_1_FIELD_NUMBER: _ClassVar[int]
    DISTRIBUTION_2_FIELD_NUMBER: _ClassVar[int]
    HISTOGRAM_1_FIELD_NUMBER: _ClassVar[int]
    HISTOGRAM_2_FIELD_NUMBER: _ClassVar[int]
    HISTOGRAM_3_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_1_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_2_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_3_FIELD_NUMBER: _ClassVar[int]
    SKETCH_FIELD_NUMBER: _ClassVar[int]
    name: str
    timestamp: Instant
    tags: _containers.ScalarMap[str, str]
    kind: Metric.Kind
    namespace: str
    interval_ms: int
    counter: Metric.Number
    gauge: Metric.Number
    set: bytes
    distribution_1: bytes
    distribution_2: bytes
    histogram_1: bytes
    histogram_2: bytes
    histogram_3: bytes
    summary_1: bytes
    summary_2: bytes
    summary_3: bytes
    sketch: bytes
    def __init__(self, name: _Optional[str] = ..., timestamp: _Optional[_Union[Instant, _Mapping]] = ..., tags: _Optional[_Mapping[str, str]] = ..., kind: _Optional[_Union[Metric.Kind, str]] = ..., namespace: _Optional[str] = ..., interval_ms: _Optional[int] = ..., counter: _Optional[_Union[Metric.Number, _Mapping]] = ..., gauge: _Optional[_Union[Metric.Number, _Mapping]] = ..., set: _Optional[bytes] = ..., distribution_1: _Optional[bytes] = ..., distribution_2: _Optional[bytes] = ..., histogram_1: _Optional[bytes] = ..., histogram_2: _Optional[bytes] = ..., histogram_3: _Optional[bytes] = ..., summary_1: _Optional[bytes] = ..., summary_2: _Optional[bytes] = ..., summary_3: _Optional[bytes] = ..., sketch: _Optional[bytes] = ...) -> None: ...

class Trace(_message.Message):
    __slots__ = ("fields",)
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    fields: _containers.RepeatedCompositeFieldContainer[Field]
    def __init__(self, fields: _Optional[_Iterable[_Union[Field, _Mapping]]] = ...) -> None: ...

class Metadata(_message.Message):
    __slots__ = ("value", "source_event_id")
    VALUE_FIELD_NUMBER: _ClassVar[int]
    SOURCE_EVENT_ID_FIELD_NUMBER: _ClassVar[int]
    value: Value
    source_event_id: bytes
    def __init__(self, value: _Optional[_Union[Value, _Mapping]] = ..., source_event_id: _Optional[bytes] = ...) -> None: ...

class Field(_message.Message):
    __slots__ = ("key", "value")
    KEY_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    key: bytes
    value: Value
    def __init__(self, key: _Optional[bytes] = ..., value: _Optional[_Union[Value, _Mapping]] = ...) -> None: ...

class Value(_message.Message):
    __slots__ = ("text", "instant", "integer", "real", "flag", "object", "list", "null")
    TEXT_FIELD_NUMBER: _ClassVar[int]
    INSTANT_FIELD_NUMBER: _ClassVar[int]
    INTEGER_FIELD_NUMBER: _ClassVar[int]
    REAL_FIELD_NUMBER: _ClassVar[int]
    FLAG_FIELD_NUMBER: _ClassVar[int]
    OBJECT_FIELD_NUMBER: _ClassVar[int]
    LIST_FIELD_NUMBER: _ClassVar[int]
    NULL_FIELD_NUMBER: _ClassVar[int]
    text: bytes
    instant: Instant
    integer: int
    real: float
    flag: bool
    object: Object
    list: List
    null: int
    def __init__(self, text: _Optional[bytes] = ..., instant: _Optional[_Union[Instant, _Mapping]] = ..., integer: _Optional[int] = ..., real: _Optional[float] = ..., flag: _Optional[bool] = ..., object: _Optional[_Union[Object, _Mapping]] = ..., list: _Optional[_Union[List, _Mapping]] = ..., null: _Optional[int] = ...) -> None: ...

class Object(_message.Message):
    __slots__ = ("fields",)
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    fields: _containers.RepeatedCompositeFieldContainer[Field]
    def __init__(self, fields: _Optional[_Iterable[_Union[Field, _Mapping]]] = ...) -> None: ...

class List(_message.Message):
    __slots__ = ("items",)
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    items: _containers.RepeatedCompositeFieldContainer[Value]
    def __init__(self, items: _Optional[_Iterable[_Union[Value, _Mapping]]] = ...) -> None: ...

class Instant(_message.Message):
    __slots__ = ("seconds", "nanos")
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    NANOS_FIELD_NUMBER: _ClassVar[int]
    seconds: int
    nanos: int
    def __init__(self, seconds: _Optional[int] = ..., nanos: _Optional[int] = ...) -> None: ...
