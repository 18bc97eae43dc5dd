"""The slot and commit rules against a model, with skewed ranks and crashes.

The agents here are the real ledger, slots and persister, over real segments and a real folder. The model
plays the trainers, the network between nodes, and the order in which everything happens.
"""

import shutil
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from flashckpt.session import restorable
from flashckpt_agent import node as nodes
from flashckpt_agent.disk import persister
from flashckpt_agent.disk.metadata import signature
from flashckpt_agent.ledger import Disk, Ledger, slot_choice
from flashckpt_agent.memory import reservations
from flashckpt_agent.memory.segments import Segments
from flashckpt_proto import slot_tickets
from flashckpt_proto.catalog import list_run
from flashckpt_proto.formats import folder as formats
from flashckpt_proto.formats import index, names
from flashckpt_proto.formats import slot as header
from flashckpt_proto.formats.schema import Schema
from flashckpt_proto.formats.tree import Branch
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SaveId
from flashckpt_proto.storage.local import LocalFolder

LAYOUT = index.PackedLayout.pack(
    Schema(Branch("dict", {}), [], {}, 0), np.empty((0, index.BOX), np.int64), []
)
CAPACITY = header.HEADER_BYTES + header.PAGE
NUMBER = st.integers(0, 11)


class Killed(BaseException):
    pass


def content(save, rank):
    return f"{save} {rank}".encode().ljust(32)


class Agent:
    """One node's agent, whose threads the model runs by hand."""

    def __init__(self, shm, policy, trainers):
        self.shm = shm
        self.node = nodes.Node(shm, Segments(shm, shm, None))
        self.node.checksum = lambda *_: None
        self.node.join = lambda trainer: self.run.join(trainer)
        self.run = self.node._run(policy)
        self.run.persister.running = True
        with mock.patch.object(nodes.leases, "living", lambda _: trainers):
            self.node.adopt()

    def kill(self):
        for segment in self.run.slots.segments.values():
            segment.close()

    def write(self):
        if save := self.run.ledger.next_write():
            self.run.persister._run_guarded(save, self.run.persister._write)

    def poll(self):
        for pending in list(self.run.persister._pending.values()):
            self.run.persister._run_guarded(pending.save, self.run.persister._poll)

    def held(self):
        """What a new agent would find, from the bytes alone."""
        for path in self.shm.iterdir():
            data = path.read_bytes()
            found = header.read(path.name, data)
            if found.state is header.State.SEALED:
                seal = found.record.seal
                assert data[seal.origin :][: seal.size] == content(SaveId.of(seal), seal.rank)
                yield SaveId.of(seal), seal.rank


class Job(RuleBasedStateMachine):
    @initialize(
        node_of=st.sampled_from([[0], [0, 0], [0, 1], [0, 0, 1]]),
        keep_last=st.integers(1, 2),
        rescue=st.booleans(),
    )
    def start(self, node_of, keep_last, rescue):
        self.home = Path(tempfile.mkdtemp(prefix="test-rules-", dir="/dev/shm"))
        self.patch = mock.patch.object(persister, "_LEADER_SECONDS", 0)
        self.patch.start()
        self.folder = LocalFolder(str(self.home / "run"))
        self.folder.make()
        run_id = formats.create_run_id(self.folder)
        self.policy = pb.Run(
            directory=self.folder.location, id=run_id, keep_last=keep_last, rescue=rescue, timeout=600
        )
        self.node_of, self.ranks = node_of, range(len(node_of))
        self.agents = []
        for number in range(max(node_of) + 1):
            (self.home / str(number)).mkdir()
            self.agents.append(Agent(self.home / str(number), self.policy, []))
        self.attempt, self.trainers = 0, {}
        self.claims = 0  # of tickets
        self.calls, self.sealed = {}, {}  # by save: its step and storage; the ranks that have sealed it
        self.durable = SaveId(0, 0)  # the newest that an agent has reported as committed
        self.restart()

    def teardown(self):
        if not hasattr(self, "home"):
            return
        try:
            self.no_crash_leaves_the_job_stuck()
        finally:
            self.patch.stop()
            for agent in self.agents:
                agent.kill()
            shutil.rmtree(self.home)

    def no_crash_leaves_the_job_stuck(self):
        self.restart()
        for step in range(3):
            self.settle()
            self.save_everywhere(step, False)
        assert len(self.sealed[SaveId(self.attempt, 3)]) == len(self.ranks)

    def settle(self):
        for _ in range(4):
            for agent in self.agents:
                with agent.node.lock:
                    agent.write()
                    agent.poll()

    def complete(self):
        return [save for save, ranks in self.sealed.items() if len(ranks) == len(self.ranks)]

    def agent_of(self, rank):
        return self.agents[self.node_of[rank]]

    @rule(number=NUMBER, step=st.integers(0, 3), to_disk=st.booleans())
    def advance(self, number, step, to_disk):
        """One rank takes the next half of a save, if it can."""
        rank = number % len(self.ranks)
        if (trainer := self.trainers.get(rank)) is None:
            return
        agent, save = self.agent_of(rank), SaveId(self.attempt, self.next[rank])
        step, to_disk = self.calls.setdefault(save, (step, to_disk))
        with agent.node.lock:
            if rank in self.reserved:
                self.seal(agent, trainer, save, step, to_disk)
            else:
                self.reserve(agent, trainer, save)

    def reserve(self, agent, trainer, save):
        if file := self.claim_ticket(trainer, save) or self.call_reserve(agent, trainer, save):
            self.reserved[trainer.rank] = self.mapped[trainer.rank][file.path] = file
            with open(file.path, "r+b") as slot:
                slot.seek(header.HEADER_BYTES)
                slot.write(b"half written")

    def claim_ticket(self, trainer, save):
        """Takes a slot as a trainer does, with no word to the agent."""
        seal = pb.Seal(attempt=save.attempt, sequence=save.sequence, rank=trainer.rank)
        for file in self.mapped[trainer.rank].values():
            if Path(file.path).exists():
                with open(file.path, "r+b") as slot:
                    if slot_tickets.claim(slot.fileno(), pb.SlotRecord(run=self.policy, seal=seal)):
                        self.claims += 1
                        return file
        return None

    def call_reserve(self, agent, trainer, save):
        """Calls Reserve, unless that would wait."""
        ledger, rank = agent.run.ledger, trainer.rank
        ledger.begin_save(trainer, save)
        agent.run.publish()
        if slot_choice.choose_slot(ledger, rank, save) or slot_choice.may_add_slot(ledger, rank):
            request = pb.ReserveRequest(sequence=save.sequence, needed=CAPACITY, capacity=CAPACITY)
            return reservations.reserve(agent.run.slots, trainer, request)
        return None

    def seal(self, agent, trainer, save, step, to_disk):
        rank, file = trainer.rank, self.reserved.pop(trainer.rank)
        seal = pb.Seal(
            run_id=self.policy.id,
            attempt=save.attempt,
            sequence=save.sequence,
            step=step,
            storage=int(to_disk),
            rank=rank,
            world_size=len(self.ranks),
            node_ranks=trainer.node_ranks,
            origin=header.HEADER_BYTES,
            size=32,
        )
        with open(file.path, "r+b") as slot:
            slot.seek(seal.origin)
            slot.write(content(save, rank) + LAYOUT.draft(seal, np.empty((0, index.VALUE_COLUMNS), np.int64)))
        agent.run.slots.seal(trainer, pb.SealRequest(slot=file, seal=seal, wants_ticket=True))
        self.sealed.setdefault(save, set()).add(rank)
        self.next[rank] += 1

    @rule(step=st.integers(0, 3), to_disk=st.booleans())
    def save_everywhere(self, step, to_disk):
        for rank in [*self.ranks] * 2:
            self.advance(rank, step, to_disk)
        for number in range(len(self.agents)):
            self.confirm(number)

    @rule(number=NUMBER)
    def confirm(self, number):
        """The verdicts reach one node, which takes its first rank."""
        node = number % len(self.agents)
        if self.node_of.index(node) in self.trainers:
            with self.agents[node].node.lock:
                for save in self.complete():
                    if save.attempt == self.attempt:
                        self.agents[node].run.ledger.confirm(save)
                self.agents[node].run.publish()

    @rule(number=NUMBER)
    def prepare(self, number):
        if trainer := self.trainers.get(number % len(self.ranks)):
            agent = self.agent_of(trainer.rank)
            with agent.node.lock:
                for file in reservations.preallocate(agent.run.slots, trainer, CAPACITY):
                    self.mapped[trainer.rank][file.path] = file

    @rule(number=NUMBER)
    def read_while_the_job_saves(self, number):
        """What a reader was offered stays as it is, tickets or not, until it lets go."""
        agent = self.agents[number % len(self.agents)]
        with agent.node.lock:
            offered = agent.run.slots.offer("reader")
        for _ in range(2):
            self.save_everywhere(0, False)
        assert {(SaveId.of(slot.seal), slot.seal.rank) for slot in offered} <= set(agent.held())
        with agent.node.lock:
            agent.run.slots.release("reader")

    @rule()
    def close(self):
        """Each rank asks for the newest complete save on disk, and leaves."""
        newest = max(self.complete(), default=None)
        for rank in list(self.trainers):
            agent, trainer = self.agent_of(rank), self.trainers.pop(rank)
            with agent.node.lock:
                assert newest is None or agent.run.persist(trainer, newest)
                agent.run.leave(trainer.token, clean=True)

    @rule(number=NUMBER, action=st.sampled_from(["write", "poll"]), fatal_call=st.none() | NUMBER)
    def work(self, number, action, fatal_call):
        """The persister takes a turn, and may be killed before one of its changes to the folder."""
        agent, calls = self.agents[number % len(self.agents)], iter(range(1000))

        def mortal(method):
            def call(*arguments):
                if next(calls) == fatal_call:
                    raise Killed
                return method(*arguments)

            return call

        changes = {
            name: mortal(getattr(LocalFolder, name)) for name in ("write", "publish", "claim", "remove")
        }
        try:
            with mock.patch.multiple(LocalFolder, **changes), agent.node.lock:
                getattr(agent, action)()
        except Killed:
            self.kill_agent(number)

    @rule(number=NUMBER)
    def kill_agent(self, number):
        node = number % len(self.agents)
        self.agents[node].kill()
        living = [trainer for rank, trainer in self.trainers.items() if self.node_of[rank] == node]
        self.agents[node] = Agent(self.agents[node].shm, self.policy, living)

    @precondition(lambda self: self.trainers)
    @rule(number=NUMBER)
    def kill_trainer(self, number):
        trainer = self.trainers.pop(sorted(self.trainers)[number % len(self.trainers)])
        with self.agent_of(trainer.rank).node.lock:
            self.agent_of(trainer.rank).run.leave(trainer.token, clean=False)

    @rule()
    def restart(self):
        while self.trainers:
            self.kill_trainer(0)
        reports = []
        for agent in self.agents:
            with agent.node.lock:
                reports.append(restorable.report(agent.run.slots.offer("")))
        held = restorable.in_memory(reports)
        newest = max((save.id for save in held if save.complete), default=None)
        assert newest == max(self.complete(), default=None)
        self.attempt += 1
        self.next, self.reserved = dict.fromkeys(self.ranks, 1), {}
        self.mapped = {rank: {} for rank in self.ranks}  # the slot files that each trainer knows, by path
        for rank in self.ranks:
            self.trainers[rank] = trainer = pb.Trainer(
                run=self.policy,
                token=f"{self.attempt}x{rank}",
                attempt=self.attempt,
                rank=rank,
                node_ranks=[other for other in self.ranks if self.node_of[other] == self.node_of[rank]],
                whole=[save.id.message() for save in held if save.complete],
                partial=[save.id.message() for save in held if not save.complete],
            )
            self.agent_of(rank).run.join(trainer)

    @invariant()
    def the_newest_complete_save_is_whole_in_memory(self):
        held = [entry for agent in self.agents for entry in agent.held()]
        if self.complete():
            assert {rank for save, rank in held if save == max(self.complete())} == set(self.ranks)
        assert all(
            sum(s.rank == rank for s in self.agent_of(rank).run.ledger.slots) <= 3 for rank in self.ranks
        )

    @invariant()
    def only_complete_saves_are_called_so_and_no_write_fails(self):
        for save in (save for agent in self.agents for save in agent.run.ledger.saves.values()):
            assert save.id in self.complete() or not save.complete
            assert save.id not in self.complete() or not save.error or save.id < max(self.complete())
            assert save.id not in self.complete() or not (save.requested and save.disk_error)
            if save.disk is Disk.COMMITTED:
                self.durable = max(self.durable, save.id)

    @invariant()
    def what_is_committed_is_whole_and_never_older_than_was_reported(self):
        newest = SaveId(0, 0)
        for name, step in list_run(self.folder).folders.items():
            if save := step.committed:
                assert save in self.complete()
                assert self.calls[save][0] == names.parse_step(name)
                self.assert_whole(step, save)
                newest = max(newest, save)
            if step.has_metadata:
                start = step.folder.read(names.METADATA, 1 << 20)
                self.assert_whole(
                    step, next(save for save in self.sealed if start.startswith(signature(save)))
                )
        assert newest >= self.durable

    def assert_whole(self, step, save):
        for rank in self.ranks:
            assert step.folder.read(names.save_file(save, names.DATA, rank), 32) == content(save, rank)


Job.TestCase.settings = settings(
    max_examples=60,
    stateful_step_count=60,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
TestRules = seed(1)(Job).TestCase


def test_the_models_steady_saves_go_by_ticket():
    job = Job()
    job.start(node_of=[0, 1], keep_last=1, rescue=False)
    for step in range(5):
        job.save_everywhere(step, False)
    claims = job.claims
    job.teardown()
    assert claims == 3 * 2


def test_a_duplicate_job_gets_a_slot_past_three_saves_that_the_ousted_job_left_undecided():
    ledger = Ledger(pb.Run())
    older, newer = (pb.Trainer(attempt=attempt, node_ranks=[0]) for attempt in (1, 2))
    for sequence in (1, 2, 3):
        ledger.begin_save(older, SaveId(1, sequence))
        ledger.seal(ledger.add(0), pb.Seal(attempt=1, sequence=sequence, world_size=2, node_ranks=[0]))
    ledger.confirm(SaveId(1, 1))
    assert not slot_choice.may_add_slot(ledger, 0)
    ledger.begin_save(newer, SaveId(2, 1))
    assert slot_choice.choose_slot(ledger, 0, SaveId(2, 1)) is None
    assert slot_choice.may_add_slot(ledger, 0)
