from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ProcessRequest(_message.Message):
    __slots__ = ("tenant", "tag", "chunk", "chunk_id", "will_confirm", "delivered", "json")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    CHUNK_ID_FIELD_NUMBER: _ClassVar[int]
    WILL_CONFIRM_FIELD_NUMBER: _ClassVar[int]
    DELIVERED_FIELD_NUMBER: _ClassVar[int]
    JSON_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    tag: str
    chunk: bytes
    chunk_id: str
    will_confirm: bool
    delivered: _containers.RepeatedScalarFieldContainer[str]
    json: str
    def __init__(self, tenant: _Optional[str] = ..., tag: _Optional[str] = ..., chunk: _Optional[bytes] = ..., chunk_id: _Optional[str] = ..., will_confirm: _Optional[bool] = ..., delivered: _Optional[_Iterable[str]] = ..., json: _Optional[str] = ...) -> None: ...

class ProcessResponse(_message.Message):
    __slots__ = ("chunk", "released", "counts", "chunk_id", "more", "json")
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    CHUNK_ID_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    JSON_FIELD_NUMBER: _ClassVar[int]
    chunk: bytes
    released: _containers.RepeatedCompositeFieldContainer[Released]
    counts: Counts
    chunk_id: str
    more: bool
    json: str
    def __init__(self, chunk: _Optional[bytes] = ..., released: _Optional[_Iterable[_Union[Released, _Mapping]]] = ..., counts: _Optional[_Union[Counts, _Mapping]] = ..., chunk_id: _Optional[str] = ..., more: _Optional[bool] = ..., json: _Optional[str] = ...) -> None: ...

class FlushRequest(_message.Message):
    __slots__ = ("tenant", "chunk_id", "will_confirm", "delivered", "paged", "as_json")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    CHUNK_ID_FIELD_NUMBER: _ClassVar[int]
    WILL_CONFIRM_FIELD_NUMBER: _ClassVar[int]
    DELIVERED_FIELD_NUMBER: _ClassVar[int]
    PAGED_FIELD_NUMBER: _ClassVar[int]
    AS_JSON_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    chunk_id: str
    will_confirm: bool
    delivered: _containers.RepeatedScalarFieldContainer[str]
    paged: bool
    as_json: bool
    def __init__(self, tenant: _Optional[str] = ..., chunk_id: _Optional[str] = ..., will_confirm: _Optional[bool] = ..., delivered: _Optional[_Iterable[str]] = ..., paged: _Optional[bool] = ..., as_json: _Optional[bool] = ...) -> None: ...

class Counts(_message.Message):
    __slots__ = ("received", "kept", "suppressed", "absorbed")
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    KEPT_FIELD_NUMBER: _ClassVar[int]
    SUPPRESSED_FIELD_NUMBER: _ClassVar[int]
    ABSORBED_FIELD_NUMBER: _ClassVar[int]
    received: int
    kept: int
    suppressed: int
    absorbed: int
    def __init__(self, received: _Optional[int] = ..., kept: _Optional[int] = ..., suppressed: _Optional[int] = ..., absorbed: _Optional[int] = ...) -> None: ...

class Released(_message.Message):
    __slots__ = ("tenant", "tag", "chunk", "json")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    JSON_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    tag: str
    chunk: bytes
    json: str
    def __init__(self, tenant: _Optional[str] = ..., tag: _Optional[str] = ..., chunk: _Optional[bytes] = ..., json: _Optional[str] = ...) -> None: ...
