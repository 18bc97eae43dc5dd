"""Connects the agents of a job's nodes: the run's secret, their addresses, and who keeps whose replicas."""

import ipaddress
import os
import secrets
import socket
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch.distributed as dist

from flashckpt import options
from flashckpt.session.group import JOINING, Group, poll_storage
from flashckpt_proto.errors import CheckpointWarning, UsageError
from flashckpt_proto.formats import names
from flashckpt_proto.helper_threads import within
from flashckpt_proto.peers import wire
from flashckpt_proto.peers.address import VARIABLE, Address
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SaveId
from flashckpt_proto.storage import Folder
from flashckpt_proto.storage.local import LocalFolder

SECRET_NAME = "peer-secret"
_SECRET_VARIABLE = "FLASHCKPT_PEER_SECRET_FILE"
_SECRET_BYTES = range(16, 4097)
_TIMEOUT = 10.0


def connect_peers(
    trainer: pb.Trainer,
    folder: Folder,
    group: Group,
    node_of: list[int],
    wanted: int,
    update_agent: Callable[[], str],
) -> list[str]:
    """Fills in `trainer.peering`, and returns the nodes' addresses. Collective.

    `update_agent` passes the trainer's terms to the agent, and returns the address of its peer port.
    """
    nodes, here = len(set(node_of)), node_of[trainer.rank]
    replicas = min(wanted, nodes - 1)
    if replicas < wanted:  # not an error, because an elastic job may shrink to this
        outcome = (
            f"has only {replicas}" if replicas else "has none, and does not survive the loss of this node"
        )
        message = f"replicas={wanted} takes {wanted + 1} nodes, and this job has {nodes}. A save {outcome}."
        warnings.warn(message, CheckpointWarning, 5)
    if not replicas:
        return []
    peering = trainer.peering

    def listen() -> dict[str, Any]:
        secret = within(group.timeout, folder.location, lambda: _read_secret(folder, group.timeout))
        key = wire.run_secret(secret, trainer.run.id)
        peering.MergeFrom(pb.Peering(key=key, address=str(_own_address(group)), timeout=_timeout(group)))
        peering.address = update_agent()
        return {"address": peering.address, "secret": wire.fingerprint(key)}

    def meet() -> None:
        peering.holders.extend(addresses[(here + step) % nodes] for step in range(1, replicas + 1))
        peering.wards.extend(
            rank for rank, node in enumerate(node_of) if 0 < (here - node) % nodes <= replicas
        )
        peering.others.extend(addresses[(here + step) % nodes] for step in range(1, nodes))
        peering.world_size = len(node_of)
        update_agent()

    group.agree(
        JOINING, lambda: None, lambda _: within(group.timeout, folder.location, lambda: _make_secret(folder))
    )
    addresses: list[str] = group.agree(JOINING, listen, lambda reports: _addresses_by_node(reports, node_of))
    group.agree(JOINING, meet)
    return addresses


def fallback_saves(whole: dict[SaveId, int], nodes: Iterable[list[list[int]]]) -> dict[str, SaveId]:
    """Returns the earlier attempts' saves to keep until a new one is replicated, by their field in Trainer.

    `whole` has the saves' world sizes, and `nodes` each node's (attempt, sequence, rank). The copies are
    counted, because the verdicts were reached for nodes that may since have been lost.
    """
    copies = Counter(part for held in nodes for part in set(map(tuple, held)))
    if not (copies and whole):
        return {}
    fewest, safest = max(
        (min(copies[(*save, rank)] for rank in range(size)), save) for save, size in whole.items()
    )
    return {"newest_whole": max(whole), **({"newest_replicated": safest} if fewest > 1 else {})}


def _addresses_by_node(reports: list[dict[str, Any]], node_of: list[int]) -> list[str]:
    """Returns each node's address, after checking that all have one secret and can reach each other."""
    if len({report["secret"] for report in reports}) > 1:
        raise UsageError(f"The nodes have different secrets. Give {_SECRET_VARIABLE} the same file on all.")
    by_node = {node: report["address"] for node, report in zip(node_of, reports)}
    addresses = [by_node[node] for node in range(len(by_node))]
    local = [a for a in addresses if ipaddress.ip_address(Address.parse(a).host).is_loopback]
    if 0 < len(local) < len(addresses):
        raise UsageError(
            f"One node's peer port is at {local[0]}, where the others cannot reach it. Set {VARIABLE} there."
        )
    return addresses


def _own_address(group: Group) -> Address:
    """Returns the address that the user chose, or the one from which this node reaches the job's store."""
    chosen = os.environ.get(VARIABLE, "").strip()
    host, port = Address.parse(chosen) if chosen else (_store_host(group.store), 0)
    try:
        family, kind, _, _, found = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        if not chosen:
            with socket.socket(family, kind) as probe:
                probe.connect(found)  # looks up the route, and sends nothing
                found = probe.getsockname()
    except (OSError, UnicodeError) as error:
        raise UsageError(
            f"Cannot find an address for the peer port from {host}: {error}. Set {VARIABLE}."
        ) from error
    if ipaddress.ip_address(found[0]).is_unspecified:
        raise UsageError(
            f"{VARIABLE} must be the one address at which other nodes reach this one, not {host}."
        )
    return Address(str(found[0]), port)


def _store_host(store: dist.Store) -> str:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if not isinstance(store, dist.TCPStore):
        raise UsageError(f"The job has no TCP store to tell which network its nodes share. Set {VARIABLE}.")
    return store.host


def _timeout(group: Group) -> float:
    setting = os.environ.get("FLASHCKPT_PEER_TIMEOUT", "").strip()
    try:
        value: object = float(setting or _TIMEOUT)
    except ValueError:
        value = setting
    return min(options.seconds("FLASHCKPT_PEER_TIMEOUT", value), group.timeout / 4)


def _named_secret() -> Path | None:
    return Path(name).expanduser() if (name := os.environ.get(_SECRET_VARIABLE)) else None


def _default_secret(folder: Folder) -> Path:
    if not isinstance(folder, LocalFolder):
        raise UsageError(
            f"{folder.location} cannot keep a private file for the peers' secret. Set {_SECRET_VARIABLE} to "
            "a file of mode 0600 that has the same random content on every node."
        )
    return Path(folder.location, names.RUN_FOLDER, SECRET_NAME)


def _make_secret(folder: Folder) -> None:
    """Writes a random secret into the run's folder, unless it has one or the user has named a file."""
    if _named_secret() or (path := _default_secret(folder)).exists():
        return
    draft = path.with_name(f"{path.name}.tmp-{secrets.token_hex(6)}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(f"{secrets.token_hex(32)}\n")
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise UsageError(f"Cannot write the peers' secret {path}: {error.strerror}.") from error


def _read_secret(folder: Folder, timeout: float) -> bytes:
    """Returns the peers' secret, and refuses one that other users could read."""
    if (path := _named_secret()) is None:
        path = _default_secret(folder)
        poll_storage(lambda: SECRET_NAME in folder.child(names.RUN_FOLDER).list(), timeout)
    # Kubernetes lets the pod's group read a mounted Secret.
    others = 0o027 if _named_secret() else 0o077
    try:
        mode = path.stat().st_mode & 0o777
        secret = LocalFolder(str(path.parent)).read(path.name, _SECRET_BYTES.stop).strip()
    except OSError as error:
        raise UsageError(f"Cannot read the peers' secret {path}: {error.strerror}.") from error
    if mode & others:
        raise UsageError(
            f"The peers' secret {path} has mode {mode:04o}, so other users may know it. Replace it with one "
            f"of mode 0600, or set {_SECRET_VARIABLE} to a file on storage that keeps modes."
        )
    if len(secret) not in _SECRET_BYTES:
        raise UsageError(f"The peers' secret {path} must have 16 to 4096 bytes, and it has {len(secret)}.")
    return secret
