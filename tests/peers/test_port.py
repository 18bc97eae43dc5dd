"""The peer port of a test's own agents: when it is open, where, and for whom."""

import os
import random
import socket
import stat
from contextlib import ExitStack, closing, suppress

import psutil
import pytest
import torch.distributed as dist

from flashckpt import MEMORY, Checkpointer
from flashckpt.restore.find.peers import PeerConnectionPool
from flashckpt.session.group import Group
from flashckpt_agent.peers.port import MAX_UNAUTHENTICATED, Port
from flashckpt_proto.errors import PeerError, UsageError
from flashckpt_proto.peers import wire
from flashckpt_proto.peers.address import Address
from flashckpt_proto.peers.connection import Connection
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.rpc.peer_pb2 import GO, PeerMessage, PeerPut, PeerRead
from harness import run_ranks, until
from harness.peers import status
from harness.states import stamped

KEY = b"k" * 32


def listening(pid):
    sockets = psutil.Process(pid).net_connections("tcp")
    return [tuple(found.laddr) for found in sockets if found.status == psutil.CONN_LISTEN]


def until_dropped(link):
    received = b""
    with link, suppress(ConnectionError):
        while chunk := link.recv(1 << 16):
            received += chunk
    return received


def reply_to(address, data):
    link = socket.create_connection(address, timeout=60)
    with suppress(ConnectionError):
        link.sendall(data)
    return until_dropped(link)


def ask(address, key, request):
    with Connection.dial(str(address), key, 60) as connection:
        connection.send(request)
        return connection.answer()


def test_bad_callers_get_nothing_and_the_agent_keeps_serving(nodes, folder):
    def knock(address, peering, attempt, run_id):
        read = PeerRead(save=pb.SaveId(attempt=attempt, sequence=1), rank=0, length=16)
        assert ask(address, peering.key, PeerMessage(read=read)) == GO
        nonce = bytes(wire.NONCE_BYTES)
        for data in (wire.hello(KEY, nonce), random.Random(1).randbytes(1 << 20), wire.MAGIC + b"\xff" * 99):
            assert reply_to(address, data) == b""
        # Even a recorded hello earns only a welcome.
        for rest in (b"\xff" * 99, wire.frame(KEY, 0, PeerMessage(read=read).SerializeToString())):
            assert len(reply_to(address, wire.hello(peering.key, nonce) + rest)) <= wire.WELCOME_BYTES
        seal = pb.Seal(run_id=run_id, attempt=attempt, sequence=9, rank=1, world_size=2, origin=1 << 41)
        for request, why in (
            ({"read": PeerRead(save=read.save, length=1 << 40)}, "outside the slot"),
            ({"read": PeerRead(save=read.save, offset=-(1 << 62))}, "outside the slot"),
            ({"put": PeerPut(seal=seal, index_size=99, capacity=1 << 42)}, "no room"),
            ({"digest": b"early"}, "not a request"),
        ):
            with pytest.raises(PeerError, match=why):
                ask(address, peering.key, PeerMessage(**request))

    def run(rank):
        checkpointer = Checkpointer(folder, replicas=1, rescue=False)
        checkpointer.save_checkpoint(1, stamped(1, rank), MEMORY).wait()
        checkpointer.wait()
        before, trainer = status(), checkpointer._session.trainer
        (address,) = listening(before.pid)
        assert address[0] == "127.0.0.1"
        if rank == 0:
            knock(Address(*address), trainer.peering, trainer.attempt, trainer.run.id)
        assert (status().pid, status().used) == (before.pid, before.used)
        dist.barrier()
        checkpointer.save_checkpoint(2, stamped(2, rank), MEMORY).wait()
        return before.pid

    for pid in run_ranks(nodes(2), run):
        until(lambda pid=pid: not listening(pid))  # the memory stays, and the port goes with the trainers


def test_idle_connections_are_dropped_and_keep_nobody_out():
    def answer(connection, _):
        connection.send(PeerMessage(answer=GO))

    hasty, patient = (Port(pb.Peering(key=KEY, address="127.0.0.1", timeout=t), answer) for t in (0.2, 600))
    with ExitStack() as stack:
        stack.callback(hasty.close)
        stack.callback(patient.close)
        assert reply_to(hasty.address, b"") == reply_to(hasty.address, wire.MAGIC) == b""
        idle = [
            stack.enter_context(socket.create_connection(patient.address, timeout=60))
            for _ in range(MAX_UNAUTHENTICATED + 10)
        ]
        assert ask(patient.address, KEY, PeerMessage(digest=b"")) == GO
        assert [until_dropped(link) for link in idle[:10]] == [b""] * 10


def test_a_reader_passes_over_holders_that_are_gone_silent_or_unwilling():
    def give(connection, _):
        connection.send(PeerMessage(answer=GO))
        connection.send_bytes(b"bytes")

    def refuse(connection, _):
        connection.send(PeerMessage(refusal="not here"))

    peering, data = pb.Peering(key=KEY, address="127.0.0.1", timeout=1), bytearray(5)
    with (
        closing(Port(peering, give)) as willing,
        closing(Port(peering, refuse)) as unwilling,
        closing(PeerConnectionPool(peering)) as dialer,
        socket.create_server(("127.0.0.1", 0)) as silent,
        socket.socket() as gone,
    ):
        gone.bind(("127.0.0.1", 0))
        useless = [str(Address(*link.getsockname())) for link in (gone, silent)] + [str(unwilling.address)]
        dialer.read([*useless, str(willing.address)], PeerRead(length=5), [memoryview(data)])
        assert data == b"bytes"
        with pytest.raises(OSError, match="not here"):
            dialer.read(useless[1:], PeerRead(length=5), [memoryview(data)])


def test_the_port_opens_only_when_asked_for_and_the_secret_stays_in_its_file(nodes, folder, tmp_path):
    def refused(match, **variables):
        os.environ.update({f"FLASHCKPT_PEER_{name}": str(value) for name, value in variables.items()})
        with pytest.raises(UsageError, match=match):
            Checkpointer(folder, replicas=1)
        for name in variables:
            del os.environ[f"FLASHCKPT_PEER_{name}"]

    def run(rank):
        with Checkpointer(folder):
            assert not listening(status().pid)
        own = tmp_path / f"secret {rank}"
        own.write_text(f"{rank}" * 16)
        own.chmod(0o644)
        refused("has mode 0644", SECRET_FILE=own)
        own.chmod(0o600)
        refused("different secrets", SECRET_FILE=own)
        refused("Cannot read the peers' secret", SECRET_FILE=tmp_path / "absent")
        refused("must be HOST or HOST:PORT", ADDRESS="29600")
        refused("must be a positive number", TIMEOUT="soon")
        with socket.create_server(("127.0.0.1", 0)) as taken:
            refused("cannot open the peer port", ADDRESS=Address(*taken.getsockname()))
        os.environ["FLASHCKPT_PEER_ADDRESS"] = f"127.0.0.{rank + 2}"
        told, exchange = [], Group._exchange
        Group._exchange = lambda *arguments: told.append(arguments[2]) or exchange(*arguments)
        with Checkpointer(folder, replicas=1) as checkpointer:
            checkpointer.save_checkpoint(1, stamped(1, rank), MEMORY).wait()
            until(lambda: [host for host, _ in listening(status().pid)] == [f"127.0.0.{rank + 2}"])
            assert {stat.S_IMODE(path.stat().st_mode) for path in pair[rank].runtime.glob("*.lease*")} == {
                0o600
            }
            slots = b"".join(path.read_bytes() for path in pair[rank].segments())
            return checkpointer._session.trainer.peering.key, slots + repr(told).encode()

    pair = nodes(2)
    results = run_ranks(pair, run)
    secret = folder / "_flashckpt" / "peer-secret"
    assert stat.S_IMODE(secret.stat().st_mode) == 0o600
    for key, seen in results:
        assert not any(form in seen for form in (key, key.hex().encode(), secret.read_bytes().strip()))
