from flashckpt_proto.rpc import agent_pb2 as _agent_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PeerAnswer(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    WAIT: _ClassVar[PeerAnswer]
    GO: _ClassVar[PeerAnswer]
    HELD: _ClassVar[PeerAnswer]
    COMPARE: _ClassVar[PeerAnswer]
WAIT: PeerAnswer
GO: PeerAnswer
HELD: PeerAnswer
COMPARE: PeerAnswer

class PeerMessage(_message.Message):
    __slots__ = ("put", "read", "digest", "answer", "refusal", "list_saves", "inventory", "fetch")
    PUT_FIELD_NUMBER: _ClassVar[int]
    READ_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    ANSWER_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    LIST_SAVES_FIELD_NUMBER: _ClassVar[int]
    INVENTORY_FIELD_NUMBER: _ClassVar[int]
    FETCH_FIELD_NUMBER: _ClassVar[int]
    put: PeerPut
    read: PeerRead
    digest: bytes
    answer: PeerAnswer
    refusal: str
    list_saves: _agent_pb2.Empty
    inventory: PeerInventory
    fetch: PeerFetch
    def __init__(self, put: _Optional[_Union[PeerPut, _Mapping]] = ..., read: _Optional[_Union[PeerRead, _Mapping]] = ..., digest: _Optional[bytes] = ..., answer: _Optional[_Union[PeerAnswer, str]] = ..., refusal: _Optional[str] = ..., list_saves: _Optional[_Union[_agent_pb2.Empty, _Mapping]] = ..., inventory: _Optional[_Union[PeerInventory, _Mapping]] = ..., fetch: _Optional[_Union[PeerFetch, _Mapping]] = ...) -> None: ...

class PeerPut(_message.Message):
    __slots__ = ("seal", "index_size", "capacity", "offers_comparison")
    SEAL_FIELD_NUMBER: _ClassVar[int]
    INDEX_SIZE_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    OFFERS_COMPARISON_FIELD_NUMBER: _ClassVar[int]
    seal: _agent_pb2.Seal
    index_size: int
    capacity: int
    offers_comparison: bool
    def __init__(self, seal: _Optional[_Union[_agent_pb2.Seal, _Mapping]] = ..., index_size: _Optional[int] = ..., capacity: _Optional[int] = ..., offers_comparison: bool = ...) -> None: ...

class PeerRead(_message.Message):
    __slots__ = ("save", "rank", "offset", "length")
    SAVE_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    LENGTH_FIELD_NUMBER: _ClassVar[int]
    save: _agent_pb2.SaveId
    rank: int
    offset: int
    length: int
    def __init__(self, save: _Optional[_Union[_agent_pb2.SaveId, _Mapping]] = ..., rank: _Optional[int] = ..., offset: _Optional[int] = ..., length: _Optional[int] = ...) -> None: ...

class PeerFetch(_message.Message):
    __slots__ = ("save", "rank")
    SAVE_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    save: _agent_pb2.SaveId
    rank: int
    def __init__(self, save: _Optional[_Union[_agent_pb2.SaveId, _Mapping]] = ..., rank: _Optional[int] = ...) -> None: ...

class PeerInventory(_message.Message):
    __slots__ = ("saves",)
    SAVES_FIELD_NUMBER: _ClassVar[int]
    saves: _containers.RepeatedCompositeFieldContainer[HeldSave]
    def __init__(self, saves: _Optional[_Iterable[_Union[HeldSave, _Mapping]]] = ...) -> None: ...

class HeldSave(_message.Message):
    __slots__ = ("save", "world_size", "ranks", "replicated", "undecided")
    SAVE_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    REPLICATED_FIELD_NUMBER: _ClassVar[int]
    UNDECIDED_FIELD_NUMBER: _ClassVar[int]
    save: _agent_pb2.SaveId
    world_size: int
    ranks: _containers.RepeatedScalarFieldContainer[int]
    replicated: bool
    undecided: bool
    def __init__(self, save: _Optional[_Union[_agent_pb2.SaveId, _Mapping]] = ..., world_size: _Optional[int] = ..., ranks: _Optional[_Iterable[int]] = ..., replicated: bool = ..., undecided: bool = ...) -> None: ...
