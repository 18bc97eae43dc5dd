from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Storage(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    MEMORY: _ClassVar[Storage]
    DISK: _ClassVar[Storage]
MEMORY: Storage
DISK: Storage

class Empty(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SaveId(_message.Message):
    __slots__ = ("attempt", "sequence")
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    attempt: int
    sequence: int
    def __init__(self, attempt: _Optional[int] = ..., sequence: _Optional[int] = ...) -> None: ...

class Run(_message.Message):
    __slots__ = ("directory", "id", "keep_last", "keep_every", "rescue", "timeout", "job", "device", "parent_inode", "umask", "memory_limit", "keep_best", "best_metric", "best_is_highest")
    DIRECTORY_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    KEEP_LAST_FIELD_NUMBER: _ClassVar[int]
    KEEP_EVERY_FIELD_NUMBER: _ClassVar[int]
    RESCUE_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    PARENT_INODE_FIELD_NUMBER: _ClassVar[int]
    UMASK_FIELD_NUMBER: _ClassVar[int]
    MEMORY_LIMIT_FIELD_NUMBER: _ClassVar[int]
    KEEP_BEST_FIELD_NUMBER: _ClassVar[int]
    BEST_METRIC_FIELD_NUMBER: _ClassVar[int]
    BEST_IS_HIGHEST_FIELD_NUMBER: _ClassVar[int]
    directory: str
    id: str
    keep_last: int
    keep_every: int
    rescue: bool
    timeout: float
    job: str
    device: int
    parent_inode: int
    umask: int
    memory_limit: int
    keep_best: int
    best_metric: str
    best_is_highest: bool
    def __init__(self, directory: _Optional[str] = ..., id: _Optional[str] = ..., keep_last: _Optional[int] = ..., keep_every: _Optional[int] = ..., rescue: bool = ..., timeout: _Optional[float] = ..., job: _Optional[str] = ..., device: _Optional[int] = ..., parent_inode: _Optional[int] = ..., umask: _Optional[int] = ..., memory_limit: _Optional[int] = ..., keep_best: _Optional[int] = ..., best_metric: _Optional[str] = ..., best_is_highest: bool = ...) -> None: ...

class Trainer(_message.Message):
    __slots__ = ("run", "token", "attempt", "rank", "node_ranks", "whole", "partial", "newest_whole", "newest_replicated", "peering", "access", "cpus", "verdicts")
    RUN_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    NODE_RANKS_FIELD_NUMBER: _ClassVar[int]
    WHOLE_FIELD_NUMBER: _ClassVar[int]
    PARTIAL_FIELD_NUMBER: _ClassVar[int]
    NEWEST_WHOLE_FIELD_NUMBER: _ClassVar[int]
    NEWEST_REPLICATED_FIELD_NUMBER: _ClassVar[int]
    PEERING_FIELD_NUMBER: _ClassVar[int]
    ACCESS_FIELD_NUMBER: _ClassVar[int]
    CPUS_FIELD_NUMBER: _ClassVar[int]
    VERDICTS_FIELD_NUMBER: _ClassVar[int]
    run: Run
    token: str
    attempt: int
    rank: int
    node_ranks: _containers.RepeatedScalarFieldContainer[int]
    whole: _containers.RepeatedCompositeFieldContainer[SaveId]
    partial: _containers.RepeatedCompositeFieldContainer[SaveId]
    newest_whole: SaveId
    newest_replicated: SaveId
    peering: Peering
    access: str
    cpus: _containers.RepeatedScalarFieldContainer[int]
    verdicts: _containers.RepeatedCompositeFieldContainer[Verdict]
    def __init__(self, run: _Optional[_Union[Run, _Mapping]] = ..., token: _Optional[str] = ..., attempt: _Optional[int] = ..., rank: _Optional[int] = ..., node_ranks: _Optional[_Iterable[int]] = ..., whole: _Optional[_Iterable[_Union[SaveId, _Mapping]]] = ..., partial: _Optional[_Iterable[_Union[SaveId, _Mapping]]] = ..., newest_whole: _Optional[_Union[SaveId, _Mapping]] = ..., newest_replicated: _Optional[_Union[SaveId, _Mapping]] = ..., peering: _Optional[_Union[Peering, _Mapping]] = ..., access: _Optional[str] = ..., cpus: _Optional[_Iterable[int]] = ..., verdicts: _Optional[_Iterable[_Union[Verdict, _Mapping]]] = ...) -> None: ...

class Peering(_message.Message):
    __slots__ = ("key", "address", "timeout", "holders", "wards", "others", "world_size")
    KEY_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    HOLDERS_FIELD_NUMBER: _ClassVar[int]
    WARDS_FIELD_NUMBER: _ClassVar[int]
    OTHERS_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    key: bytes
    address: str
    timeout: float
    holders: _containers.RepeatedScalarFieldContainer[str]
    wards: _containers.RepeatedScalarFieldContainer[int]
    others: _containers.RepeatedScalarFieldContainer[str]
    world_size: int
    def __init__(self, key: _Optional[bytes] = ..., address: _Optional[str] = ..., timeout: _Optional[float] = ..., holders: _Optional[_Iterable[str]] = ..., wards: _Optional[_Iterable[int]] = ..., others: _Optional[_Iterable[str]] = ..., world_size: _Optional[int] = ...) -> None: ...

class OpenReply(_message.Message):
    __slots__ = ("peer_address",)
    PEER_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    peer_address: str
    def __init__(self, peer_address: _Optional[str] = ...) -> None: ...

class TrainerRef(_message.Message):
    __slots__ = ("run_key", "token")
    RUN_KEY_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    run_key: str
    token: str
    def __init__(self, run_key: _Optional[str] = ..., token: _Optional[str] = ...) -> None: ...

class Seal(_message.Message):
    __slots__ = ("run_id", "attempt", "sequence", "step", "storage", "rank", "world_size", "node_ranks", "samples", "time", "origin", "size", "values_offset", "folder", "replicas", "newest_seen", "review", "metrics", "frozen_size", "frozen_in_memory", "prunes_whole_folders", "best_step")
    class SamplesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class MetricsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    STORAGE_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORLD_SIZE_FIELD_NUMBER: _ClassVar[int]
    NODE_RANKS_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    ORIGIN_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    VALUES_OFFSET_FIELD_NUMBER: _ClassVar[int]
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    NEWEST_SEEN_FIELD_NUMBER: _ClassVar[int]
    REVIEW_FIELD_NUMBER: _ClassVar[int]
    METRICS_FIELD_NUMBER: _ClassVar[int]
    FROZEN_SIZE_FIELD_NUMBER: _ClassVar[int]
    FROZEN_IN_MEMORY_FIELD_NUMBER: _ClassVar[int]
    PRUNES_WHOLE_FOLDERS_FIELD_NUMBER: _ClassVar[int]
    BEST_STEP_FIELD_NUMBER: _ClassVar[int]
    run_id: str
    attempt: int
    sequence: int
    step: int
    storage: Storage
    rank: int
    world_size: int
    node_ranks: _containers.RepeatedScalarFieldContainer[int]
    samples: _containers.ScalarMap[str, str]
    time: float
    origin: int
    size: int
    values_offset: int
    folder: str
    replicas: int
    newest_seen: SaveId
    review: Review
    metrics: _containers.ScalarMap[str, float]
    frozen_size: int
    frozen_in_memory: int
    prunes_whole_folders: bool
    best_step: int
    def __init__(self, run_id: _Optional[str] = ..., attempt: _Optional[int] = ..., sequence: _Optional[int] = ..., step: _Optional[int] = ..., storage: _Optional[_Union[Storage, str]] = ..., rank: _Optional[int] = ..., world_size: _Optional[int] = ..., node_ranks: _Optional[_Iterable[int]] = ..., samples: _Optional[_Mapping[str, str]] = ..., time: _Optional[float] = ..., origin: _Optional[int] = ..., size: _Optional[int] = ..., values_offset: _Optional[int] = ..., folder: _Optional[str] = ..., replicas: _Optional[int] = ..., newest_seen: _Optional[_Union[SaveId, _Mapping]] = ..., review: _Optional[_Union[Review, _Mapping]] = ..., metrics: _Optional[_Mapping[str, float]] = ..., frozen_size: _Optional[int] = ..., frozen_in_memory: _Optional[int] = ..., prunes_whole_folders: bool = ..., best_step: _Optional[int] = ...) -> None: ...

class Review(_message.Message):
    __slots__ = ("scan", "is_baseline", "has_moved", "tolerated", "to_disk")
    SCAN_FIELD_NUMBER: _ClassVar[int]
    IS_BASELINE_FIELD_NUMBER: _ClassVar[int]
    HAS_MOVED_FIELD_NUMBER: _ClassVar[int]
    TOLERATED_FIELD_NUMBER: _ClassVar[int]
    TO_DISK_FIELD_NUMBER: _ClassVar[int]
    scan: bool
    is_baseline: bool
    has_moved: bool
    tolerated: _containers.RepeatedScalarFieldContainer[int]
    to_disk: bool
    def __init__(self, scan: bool = ..., is_baseline: bool = ..., has_moved: bool = ..., tolerated: _Optional[_Iterable[int]] = ..., to_disk: bool = ...) -> None: ...

class Finding(_message.Message):
    __slots__ = ("health", "key", "has_baseline", "tolerated")
    HEALTH_FIELD_NUMBER: _ClassVar[int]
    KEY_FIELD_NUMBER: _ClassVar[int]
    HAS_BASELINE_FIELD_NUMBER: _ClassVar[int]
    TOLERATED_FIELD_NUMBER: _ClassVar[int]
    health: int
    key: str
    has_baseline: bool
    tolerated: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, health: _Optional[int] = ..., key: _Optional[str] = ..., has_baseline: bool = ..., tolerated: _Optional[_Iterable[int]] = ...) -> None: ...

class Verdict(_message.Message):
    __slots__ = ("save", "finding", "to_disk")
    SAVE_FIELD_NUMBER: _ClassVar[int]
    FINDING_FIELD_NUMBER: _ClassVar[int]
    TO_DISK_FIELD_NUMBER: _ClassVar[int]
    save: SaveId
    finding: Finding
    to_disk: bool
    def __init__(self, save: _Optional[_Union[SaveId, _Mapping]] = ..., finding: _Optional[_Union[Finding, _Mapping]] = ..., to_disk: bool = ...) -> None: ...

class JudgeRequest(_message.Message):
    __slots__ = ("run_key", "verdict")
    RUN_KEY_FIELD_NUMBER: _ClassVar[int]
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    run_key: str
    verdict: Verdict
    def __init__(self, run_key: _Optional[str] = ..., verdict: _Optional[_Union[Verdict, _Mapping]] = ...) -> None: ...

class NewsRequest(_message.Message):
    __slots__ = ("trainer", "until_written", "until_assembled")
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    UNTIL_WRITTEN_FIELD_NUMBER: _ClassVar[int]
    UNTIL_ASSEMBLED_FIELD_NUMBER: _ClassVar[int]
    trainer: TrainerRef
    until_written: bool
    until_assembled: bool
    def __init__(self, trainer: _Optional[_Union[TrainerRef, _Mapping]] = ..., until_written: bool = ..., until_assembled: bool = ...) -> None: ...

class News(_message.Message):
    __slots__ = ("scanned_sequence", "finding", "alarm_sequence", "alarm", "failed_sequence", "disk_error", "files_error")
    SCANNED_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    FINDING_FIELD_NUMBER: _ClassVar[int]
    ALARM_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    ALARM_FIELD_NUMBER: _ClassVar[int]
    FAILED_SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    DISK_ERROR_FIELD_NUMBER: _ClassVar[int]
    FILES_ERROR_FIELD_NUMBER: _ClassVar[int]
    scanned_sequence: int
    finding: Finding
    alarm_sequence: int
    alarm: str
    failed_sequence: int
    disk_error: str
    files_error: str
    def __init__(self, scanned_sequence: _Optional[int] = ..., finding: _Optional[_Union[Finding, _Mapping]] = ..., alarm_sequence: _Optional[int] = ..., alarm: _Optional[str] = ..., failed_sequence: _Optional[int] = ..., disk_error: _Optional[str] = ..., files_error: _Optional[str] = ...) -> None: ...

class SlotRecord(_message.Message):
    __slots__ = ("run", "seal", "replica")
    RUN_FIELD_NUMBER: _ClassVar[int]
    SEAL_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    run: Run
    seal: Seal
    replica: bool
    def __init__(self, run: _Optional[_Union[Run, _Mapping]] = ..., seal: _Optional[_Union[Seal, _Mapping]] = ..., replica: bool = ...) -> None: ...

class SlotFile(_message.Message):
    __slots__ = ("path", "inode", "capacity", "sparse")
    PATH_FIELD_NUMBER: _ClassVar[int]
    INODE_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    SPARSE_FIELD_NUMBER: _ClassVar[int]
    path: str
    inode: int
    capacity: int
    sparse: bool
    def __init__(self, path: _Optional[str] = ..., inode: _Optional[int] = ..., capacity: _Optional[int] = ..., sparse: bool = ...) -> None: ...

class WarmRequest(_message.Message):
    __slots__ = ("trainer", "capacity", "near_cpus")
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    NEAR_CPUS_FIELD_NUMBER: _ClassVar[int]
    trainer: TrainerRef
    capacity: int
    near_cpus: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, trainer: _Optional[_Union[TrainerRef, _Mapping]] = ..., capacity: _Optional[int] = ..., near_cpus: _Optional[_Iterable[int]] = ...) -> None: ...

class WarmReply(_message.Message):
    __slots__ = ("slots",)
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    slots: _containers.RepeatedCompositeFieldContainer[SlotFile]
    def __init__(self, slots: _Optional[_Iterable[_Union[SlotFile, _Mapping]]] = ...) -> None: ...

class ReserveRequest(_message.Message):
    __slots__ = ("trainer", "sequence", "needed", "capacity", "near_cpus", "allow_sparse")
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    NEEDED_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    NEAR_CPUS_FIELD_NUMBER: _ClassVar[int]
    ALLOW_SPARSE_FIELD_NUMBER: _ClassVar[int]
    trainer: TrainerRef
    sequence: int
    needed: int
    capacity: int
    near_cpus: _containers.RepeatedScalarFieldContainer[int]
    allow_sparse: bool
    def __init__(self, trainer: _Optional[_Union[TrainerRef, _Mapping]] = ..., sequence: _Optional[int] = ..., needed: _Optional[int] = ..., capacity: _Optional[int] = ..., near_cpus: _Optional[_Iterable[int]] = ..., allow_sparse: bool = ...) -> None: ...

class SealRequest(_message.Message):
    __slots__ = ("trainer", "slot", "seal", "stall", "wants_ticket")
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    SLOT_FIELD_NUMBER: _ClassVar[int]
    SEAL_FIELD_NUMBER: _ClassVar[int]
    STALL_FIELD_NUMBER: _ClassVar[int]
    WANTS_TICKET_FIELD_NUMBER: _ClassVar[int]
    trainer: TrainerRef
    slot: SlotFile
    seal: Seal
    stall: float
    wants_ticket: bool
    def __init__(self, trainer: _Optional[_Union[TrainerRef, _Mapping]] = ..., slot: _Optional[_Union[SlotFile, _Mapping]] = ..., seal: _Optional[_Union[Seal, _Mapping]] = ..., stall: _Optional[float] = ..., wants_ticket: bool = ...) -> None: ...

class ConfirmRequest(_message.Message):
    __slots__ = ("run_key", "save", "error", "of_replicas")
    RUN_KEY_FIELD_NUMBER: _ClassVar[int]
    SAVE_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    OF_REPLICAS_FIELD_NUMBER: _ClassVar[int]
    run_key: str
    save: SaveId
    error: str
    of_replicas: bool
    def __init__(self, run_key: _Optional[str] = ..., save: _Optional[_Union[SaveId, _Mapping]] = ..., error: _Optional[str] = ..., of_replicas: bool = ...) -> None: ...

class PersistRequest(_message.Message):
    __slots__ = ("trainer", "save")
    TRAINER_FIELD_NUMBER: _ClassVar[int]
    SAVE_FIELD_NUMBER: _ClassVar[int]
    trainer: TrainerRef
    save: SaveId
    def __init__(self, trainer: _Optional[_Union[TrainerRef, _Mapping]] = ..., save: _Optional[_Union[SaveId, _Mapping]] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("save", "known", "node_sealed", "claims", "complete", "committed", "error", "disk_error", "delivered", "peer_error", "replicated", "unreplicated", "replicated_step", "prune_error", "awaits_verdict", "finding", "to_disk", "news")
    class ClaimsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    SAVE_FIELD_NUMBER: _ClassVar[int]
    KNOWN_FIELD_NUMBER: _ClassVar[int]
    NODE_SEALED_FIELD_NUMBER: _ClassVar[int]
    CLAIMS_FIELD_NUMBER: _ClassVar[int]
    COMPLETE_FIELD_NUMBER: _ClassVar[int]
    COMMITTED_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    DISK_ERROR_FIELD_NUMBER: _ClassVar[int]
    DELIVERED_FIELD_NUMBER: _ClassVar[int]
    PEER_ERROR_FIELD_NUMBER: _ClassVar[int]
    REPLICATED_FIELD_NUMBER: _ClassVar[int]
    UNREPLICATED_FIELD_NUMBER: _ClassVar[int]
    REPLICATED_STEP_FIELD_NUMBER: _ClassVar[int]
    PRUNE_ERROR_FIELD_NUMBER: _ClassVar[int]
    AWAITS_VERDICT_FIELD_NUMBER: _ClassVar[int]
    FINDING_FIELD_NUMBER: _ClassVar[int]
    TO_DISK_FIELD_NUMBER: _ClassVar[int]
    NEWS_FIELD_NUMBER: _ClassVar[int]
    save: SaveId
    known: bool
    node_sealed: bool
    claims: _containers.ScalarMap[str, str]
    complete: bool
    committed: bool
    error: str
    disk_error: str
    delivered: bool
    peer_error: str
    replicated: bool
    unreplicated: str
    replicated_step: int
    prune_error: str
    awaits_verdict: bool
    finding: Finding
    to_disk: bool
    news: News
    def __init__(self, save: _Optional[_Union[SaveId, _Mapping]] = ..., known: bool = ..., node_sealed: bool = ..., claims: _Optional[_Mapping[str, str]] = ..., complete: bool = ..., committed: bool = ..., error: _Optional[str] = ..., disk_error: _Optional[str] = ..., delivered: bool = ..., peer_error: _Optional[str] = ..., replicated: bool = ..., unreplicated: _Optional[str] = ..., replicated_step: _Optional[int] = ..., prune_error: _Optional[str] = ..., awaits_verdict: bool = ..., finding: _Optional[_Union[Finding, _Mapping]] = ..., to_disk: bool = ..., news: _Optional[_Union[News, _Mapping]] = ...) -> None: ...

class WatchRequest(_message.Message):
    __slots__ = ("run_key", "saves", "version", "wait")
    RUN_KEY_FIELD_NUMBER: _ClassVar[int]
    SAVES_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    run_key: str
    saves: _containers.RepeatedCompositeFieldContainer[SaveId]
    version: int
    wait: float
    def __init__(self, run_key: _Optional[str] = ..., saves: _Optional[_Iterable[_Union[SaveId, _Mapping]]] = ..., version: _Optional[int] = ..., wait: _Optional[float] = ...) -> None: ...

class WatchReply(_message.Message):
    __slots__ = ("version", "saves")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SAVES_FIELD_NUMBER: _ClassVar[int]
    version: int
    saves: _containers.RepeatedCompositeFieldContainer[Progress]
    def __init__(self, version: _Optional[int] = ..., saves: _Optional[_Iterable[_Union[Progress, _Mapping]]] = ...) -> None: ...

class OfferRequest(_message.Message):
    __slots__ = ("run_key", "reader", "wants_findings")
    RUN_KEY_FIELD_NUMBER: _ClassVar[int]
    READER_FIELD_NUMBER: _ClassVar[int]
    WANTS_FINDINGS_FIELD_NUMBER: _ClassVar[int]
    run_key: str
    reader: str
    wants_findings: bool
    def __init__(self, run_key: _Optional[str] = ..., reader: _Optional[str] = ..., wants_findings: bool = ...) -> None: ...

class OfferedSlot(_message.Message):
    __slots__ = ("seal", "file", "complete", "committed", "replica", "finding")
    SEAL_FIELD_NUMBER: _ClassVar[int]
    FILE_FIELD_NUMBER: _ClassVar[int]
    COMPLETE_FIELD_NUMBER: _ClassVar[int]
    COMMITTED_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    FINDING_FIELD_NUMBER: _ClassVar[int]
    seal: Seal
    file: SlotFile
    complete: bool
    committed: bool
    replica: bool
    finding: Finding
    def __init__(self, seal: _Optional[_Union[Seal, _Mapping]] = ..., file: _Optional[_Union[SlotFile, _Mapping]] = ..., complete: bool = ..., committed: bool = ..., replica: bool = ..., finding: _Optional[_Union[Finding, _Mapping]] = ...) -> None: ...

class OfferReply(_message.Message):
    __slots__ = ("node", "attempt", "slots", "withheld", "format_version")
    NODE_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    WITHHELD_FIELD_NUMBER: _ClassVar[int]
    FORMAT_VERSION_FIELD_NUMBER: _ClassVar[int]
    node: str
    attempt: int
    slots: _containers.RepeatedCompositeFieldContainer[OfferedSlot]
    withheld: Seal
    format_version: int
    def __init__(self, node: _Optional[str] = ..., attempt: _Optional[int] = ..., slots: _Optional[_Iterable[_Union[OfferedSlot, _Mapping]]] = ..., withheld: _Optional[_Union[Seal, _Mapping]] = ..., format_version: _Optional[int] = ...) -> None: ...

class RestoredRequest(_message.Message):
    __slots__ = ("source",)
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    source: str
    def __init__(self, source: _Optional[str] = ...) -> None: ...

class FlushRequest(_message.Message):
    __slots__ = ("job", "run_key", "timeout")
    JOB_FIELD_NUMBER: _ClassVar[int]
    RUN_KEY_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_FIELD_NUMBER: _ClassVar[int]
    job: str
    run_key: str
    timeout: float
    def __init__(self, job: _Optional[str] = ..., run_key: _Optional[str] = ..., timeout: _Optional[float] = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SlotStatus(_message.Message):
    __slots__ = ("rank", "capacity", "state", "step")
    RANK_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    rank: int
    capacity: int
    state: str
    step: int
    def __init__(self, rank: _Optional[int] = ..., capacity: _Optional[int] = ..., state: _Optional[str] = ..., step: _Optional[int] = ...) -> None: ...

class RunStatus(_message.Message):
    __slots__ = ("directory", "trainers", "slots", "memory_step", "disk_step", "pending_steps", "last_error", "peer_step", "peer_problems", "policy")
    DIRECTORY_FIELD_NUMBER: _ClassVar[int]
    TRAINERS_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_STEP_FIELD_NUMBER: _ClassVar[int]
    DISK_STEP_FIELD_NUMBER: _ClassVar[int]
    PENDING_STEPS_FIELD_NUMBER: _ClassVar[int]
    LAST_ERROR_FIELD_NUMBER: _ClassVar[int]
    PEER_STEP_FIELD_NUMBER: _ClassVar[int]
    PEER_PROBLEMS_FIELD_NUMBER: _ClassVar[int]
    POLICY_FIELD_NUMBER: _ClassVar[int]
    directory: str
    trainers: int
    slots: _containers.RepeatedCompositeFieldContainer[SlotStatus]
    memory_step: int
    disk_step: int
    pending_steps: _containers.RepeatedScalarFieldContainer[int]
    last_error: str
    peer_step: int
    peer_problems: _containers.RepeatedScalarFieldContainer[str]
    policy: Run
    def __init__(self, directory: _Optional[str] = ..., trainers: _Optional[int] = ..., slots: _Optional[_Iterable[_Union[SlotStatus, _Mapping]]] = ..., memory_step: _Optional[int] = ..., disk_step: _Optional[int] = ..., pending_steps: _Optional[_Iterable[int]] = ..., last_error: _Optional[str] = ..., peer_step: _Optional[int] = ..., peer_problems: _Optional[_Iterable[str]] = ..., policy: _Optional[_Union[Run, _Mapping]] = ...) -> None: ...

class StatusReply(_message.Message):
    __slots__ = ("pid", "shm_dir", "used", "budget", "runs")
    PID_FIELD_NUMBER: _ClassVar[int]
    SHM_DIR_FIELD_NUMBER: _ClassVar[int]
    USED_FIELD_NUMBER: _ClassVar[int]
    BUDGET_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    pid: int
    shm_dir: str
    used: int
    budget: int
    runs: _containers.RepeatedCompositeFieldContainer[RunStatus]
    def __init__(self, pid: _Optional[int] = ..., shm_dir: _Optional[str] = ..., used: _Optional[int] = ..., budget: _Optional[int] = ..., runs: _Optional[_Iterable[_Union[RunStatus, _Mapping]]] = ...) -> None: ...
