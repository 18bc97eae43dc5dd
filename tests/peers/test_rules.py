"""The rules for replicas against a model: skewed nodes, late verdicts, dead peers, restarts and lost nodes.

The ledgers and the slots' headers are real. The model plays the trainers, the network and the store.
"""

import itertools
import threading
from types import SimpleNamespace

from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from flashckpt.session import peer_setup, restorable
from flashckpt_agent.ledger import Ledger, Peers, lost_copies, slot_choice
from flashckpt_agent.memory.slots import Slots
from flashckpt_proto.formats import slot as header
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SaveId

NUMBER = st.integers(0, 11)
AMPLE = 4  # slots for each rank


class Agent:
    def __init__(self, left_behind=()):
        self.ledger = Ledger(pb.Run())
        self.slots = Slots(self.ledger, SimpleNamespace(budget=None), threading.Lock())
        found = [(segment, header.read("", segment.view)) for segment in left_behind]
        for segment, head in sorted(found, key=lambda entry: entry[1].record.seal.attempt):
            if head.state is not header.State.EMPTY:
                self.slots.adopt(segment, head)
        self.publish()

    def publish(self):
        with self.slots.changed:
            self.slots.publish()

    def add(self, rank, replica=False):
        return self.allocate(self.ledger.add(rank, replica=replica))

    def allocate(self, slot):
        view = memoryview(bytearray(256))
        self.slots.segments[slot] = SimpleNamespace(view=view, remove=lambda: None, note_holes=lambda: None)
        return slot

    def write(self, slot, state, seal):
        header.write(self.slots.segments[slot].view, state, pb.SlotRecord(seal=seal, replica=slot.replica))

    def offer(self):
        sealed = [slot for slot in self.ledger.slots if slot.sealed]
        saves = [self.ledger.saves[slot.save] for slot in sealed]
        return [
            pb.OfferedSlot(seal=self.slots.seal_of(slot), complete=save.complete)
            for slot, save in zip(sealed, saves)
            if not save.error
        ]

    def parts(self):
        return {(slot.save, slot.rank) for slot in self.ledger.slots if slot.sealed}


class Cluster(RuleBasedStateMachine):
    @initialize(
        nodes=st.integers(2, 4), each=st.integers(1, 2), wanted=st.integers(1, 2), room=st.integers(2, 5)
    )
    def begin(self, nodes, each, wanted, room):
        self.each, self.wanted, self.room = each, wanted, min(room, AMPLE)
        self.attempt, self.sizes = 0, {}
        self.complete = None  # the newest save that every rank has sealed
        self.replicated = None  # the newest with that verdict, and how many nodes it may lose
        self.start([Agent() for _ in range(nodes)])

    def start(self, agents):
        self.agents, self.attempt, count = agents, self.attempt + 1, len(agents)
        self.replicas, self.world = min(self.wanted, count - 1), count * self.each
        self.sealed, self.reserved = [0] * self.world, {}
        self.arriving, self.votes, self.verdicts, self.fetching = {}, {}, {}, {}
        held = restorable.in_memory(restorable.report(agent.offer()) for agent in agents)
        newest = peer_setup.fallback_saves(
            {save.id: save.world_size for save in held if save.whole},
            [[[*save, rank] for save, rank in agent.parts()] for agent in agents],
        )
        self.complete = newest.get("newest_whole")
        self.trainers = [
            pb.Trainer(
                attempt=self.attempt,
                token="trainer",
                node_ranks=self.ranks(node),
                whole=[save.id.message() for save in held if save.complete],
                partial=[save.id.message() for save in held if not save.complete],
                peering=pb.Peering(
                    wards=[r for back in range(self.replicas) for r in self.ranks((node - back - 1) % count)],
                    holders=["holder"] * self.replicas,
                    world_size=self.world,
                ),
                **{name: save.message() for name, save in newest.items()},
            )
            for node in range(count)
        ]

    def ranks(self, node):
        return range(node * self.each, (node + 1) * self.each)

    def admitted(self, node):
        self.agents[node].ledger.admit(self.trainers[node])
        self.agents[node].publish()
        return self.agents[node]

    def seal_of(self, rank):
        return pb.Seal(
            attempt=self.attempt,
            sequence=self.sealed[rank] + 1,
            rank=rank,
            world_size=self.world,
            node_ranks=self.ranks(rank // self.each),
            replicas=self.replicas,
        )

    def whole(self, agents):
        parts = set().union(*(agent.parts() for agent in agents))
        return [save for save, size in self.sizes.items() if all((save, r) in parts for r in range(size))]

    @rule(rank=NUMBER)
    def train(self, rank):
        """Reserves a slot, or seals the one that is reserved."""
        rank %= self.world
        agent, seal = self.admitted(rank // self.each), self.seal_of(rank)
        ledger, save = agent.ledger, SaveId.of(seal)
        slot = slot_choice.choose_slot(ledger, rank, save)
        if self.reserved.pop(rank, False):
            agent.write(slot, header.State.SEALED, seal)
            ledger.seal(slot, seal)
            self.sizes[save], self.sealed[rank] = self.world, seal.sequence
            if min(self.sealed) == seal.sequence:
                self.complete = save
        elif slot or (slot_choice.may_add_slot(ledger, rank) and len(ledger.slots_of_rank(rank)) < self.room):
            ledger.reserve(slot := slot or agent.add(rank), save)
            agent.write(slot, header.State.RESERVED, seal)
            self.reserved[rank] = True
        elif ledger.drop_replication(rank) and "no memory" in ledger.replication_problem:
            assert self.room < AMPLE
            self.replicated = None
        agent.publish()

    @rule(node=NUMBER)
    def send(self, node):
        """Starts each of the next save's replicas, or finishes it."""
        node %= len(self.agents)
        sender = self.agents[node].ledger
        if sender.attempt == self.attempt and (save := sender.next_delivery()):
            holders = [(node + step + 1) % len(self.agents) for step in range(self.replicas)]
            taken = [self.take(holder, seal) for holder in holders for seal in save.seals.values()]
            if all(taken):
                sender.finish_delivery(save)

    def take(self, node, seal):
        agent, save = self.admitted(node), SaveId.of(seal)
        ledger = agent.ledger
        if ledger.copy_of(seal.rank, save):
            return True
        slot = self.arriving.pop((agent, seal.rank), None)
        if slot and slot.save == save and ledger.wants_replica(save):
            agent.write(slot, header.State.SEALED, seal)
            ledger.seal_replica(slot, seal)
        elif slot:
            ledger.erase(slot)
        elif ledger.wants_replica(save):
            slot = slot_choice.choose_replica_slot(ledger, seal.rank)
            if slot or slot_choice.may_add_replica_slot(ledger, seal.rank):
                ledger.reserve(slot := slot or agent.add(seal.rank, replica=True), save)
                header.clear(agent.slots.segments[slot].view)
                self.arriving[agent, seal.rank] = slot
        agent.publish()
        return False

    @rule(node=NUMBER)
    def fetch_lost_copies(self, node):
        """Starts the node's fetches, or finishes them."""
        node %= len(self.agents)
        agent, trainer = self.agents[node], self.trainers[node]
        ledger = agent.ledger
        ledger.update_trainer(trainer)
        if under_way := self.fetching.pop(agent, []):
            for slot, seal in under_way:
                assert slot in ledger.slots
                if lost_copies.wants_copy(ledger, trainer, slot.save):
                    agent.write(slot, header.State.SEALED, seal)
                    ledger.finish_fetch(slot, seal, self.attempt)
                else:
                    agent.slots.discard(slot)
        elif self.replicas:
            peers = {
                other: lost_copies.inventory(other.ledger) for other in self.agents if other is not agent
            }
            for save, rank, (source, *_) in lost_copies.plan_fetches(ledger, trainer, peers):
                if spare := slot_choice.choose_replica_slot(ledger, rank):
                    agent.slots.discard(spare)
                if slot_choice.may_add_fetch_slot(ledger, rank):
                    slot = agent.allocate(ledger.start_fetch(rank, save))
                    header.clear(agent.slots.segments[slot].view)
                    seal = source.slots.seal_of(source.ledger.copy_of(rank, save))
                    self.fetching.setdefault(agent, []).append((slot, seal))
        agent.publish()

    @rule(lost=NUMBER)
    def a_restart_with_a_fresh_node_regains_its_copies(self, lost):
        self.restart_job({lost % len(self.agents)}, joining=1, turn=lost)
        self.everyone(self.fetch_lost_copies, self.fetch_lost_copies)
        crowded = (not slot_choice.may_add_fetch_slot(a.ledger, r) for a in self.agents for r in range(8))
        if self.complete and not any(crowded):
            self.replicated = (self.complete, self.replicas)

    @rule(node=NUMBER)
    def hear(self, node):
        ledger = (agent := self.agents[node % len(self.agents)]).ledger
        for save in [save for save in ledger.saves.values() if save.id.attempt == self.attempt]:
            if save.id.sequence <= min(self.sealed):
                ledger.confirm(save.id)
            if save.seals and save.id in self.verdicts:
                ledger.decide(save.id, self.verdicts[save.id])
        agent.publish()

    @rule(node=NUMBER)
    def vote(self, node):
        node %= len(self.agents)
        for save in self.agents[node].ledger.saves.values():
            if save.id.attempt != self.attempt or save.peers is not Peers.PENDING or save.id in self.verdicts:
                continue
            if save.peer_error:
                self.verdicts[save.id] = save.peer_error
            elif save.complete and save.delivered:
                self.votes.setdefault(save.id, set()).add(node)
                if len(self.votes[save.id]) == len(self.agents):
                    self.verdicts[save.id], self.replicated = "", (save.id, self.replicas)

    @rule(node=NUMBER, refused=st.booleans())
    def lose_patience(self, node, refused):
        ledger = self.agents[node % len(self.agents)].ledger
        if (save := ledger.oldest_pending()) and save.id.attempt == self.attempt:
            if refused and not save.delivered:
                ledger.finish_delivery(save, "refused")
            elif save.complete:
                ledger.stop_waiting_for_peers("slow")

    def everyone(self, *actions, late=None):
        for action in actions:
            for node in range(len(self.agents)):
                if node != late:
                    action(node)

    @rule(peers_work=st.booleans())
    def every_rank_gets_its_slot(self, peers_work):
        """With peers that work no save is given up for it; with silent ones it still comes."""
        goal = max(self.sealed) + 1
        for _ in range(40):
            for rank in range(self.world):
                if self.sealed[rank] < goal:
                    self.train(rank)
            if min(self.sealed) == goal:
                return
            between = self.send if peers_work else lambda node: self.lose_patience(node, False)
            self.everyone(self.hear, between, self.vote)
        raise AssertionError(f"the ranks stay at {self.sealed}")

    @rule(late=NUMBER)
    def replicate(self, late):
        self.everyone(self.hear, self.send, self.send, self.send, self.vote)
        self.everyone(self.hear, late=late)

    @rule()
    def peers_that_work_catch_up(self):
        self.everyone(*[self.hear, self.send, self.vote] * 16, self.hear)
        sealed = [SaveId(self.attempt, number + 1) for number in range(min(self.sealed))]
        assert not self.replicas or all(save in self.verdicts for save in sealed)

    @rule(node=NUMBER)
    def restart_agent(self, node):
        node %= len(self.agents)
        self.agents[node] = Agent(self.agents[node].slots.segments.values())

    @rule(lost=st.sets(NUMBER, max_size=2), joining=st.integers(0, 2), turn=NUMBER)
    def restart_job(self, lost, joining, turn):
        for (agent, _), slot in self.arriving.items():
            agent.ledger.erase(slot)
        for agent, under_way in self.fetching.items():
            for slot, _ in under_way:
                agent.slots.discard(slot)
        for node, agent in enumerate(self.agents):
            for rank in self.ranks(node):
                agent.ledger.depart(self.attempt, rank)
        left = [agent for node, agent in enumerate(self.agents) if node not in lost] or self.agents[:1]
        if self.replicated and len(left) < len(self.agents):
            spare = self.replicated[1] - (len(self.agents) - len(left))
            self.replicated = (self.replicated[0], 0) if spare >= 0 else None
        agents = (left + [Agent() for _ in range(joining)])[:4]
        self.start(agents[turn % len(agents) :] + agents[: turn % len(agents)])

    @invariant()
    def the_newest_complete_save_is_whole(self):
        assert self.complete is None or self.complete in self.whole(self.agents)

    @invariant()
    def no_loss_goes_back_before_the_newest_replicated_save(self):
        if self.replicated and self.room == AMPLE:
            save, spare = self.replicated
            for left in itertools.combinations(self.agents, len(self.agents) - spare):
                assert max(self.whole(left), default=SaveId(0, 0)) >= save

    @invariant()
    def memory_is_bounded(self):
        for agent in self.agents:
            kinds = [(slot.rank, slot.replica) for slot in agent.ledger.slots]
            assert all(kinds.count(kind) <= AMPLE for kind in kinds)


TestCluster = seed(5)(Cluster).TestCase
TestCluster.settings = settings(
    max_examples=100, stateful_step_count=40, deadline=None, database=None, suppress_health_check=HealthCheck
)


def after_a_save_that_only_some_replicated(room, *senders):
    cluster = Cluster()
    cluster.begin(nodes=3, each=1, wanted=1, room=room)
    cluster.every_rank_gets_its_slot(peers_work=True)
    cluster.peers_that_work_catch_up()
    cluster.every_rank_gets_its_slot(peers_work=True)
    cluster.everyone(cluster.hear)
    for node in senders * 2:
        cluster.send(node)
    return cluster


def test_replication_goes_on_while_two_saves_of_the_last_attempt_are_kept():
    cluster = after_a_save_that_only_some_replicated(AMPLE, 0)
    cluster.restart_job(lost=set(), joining=0, turn=0)
    cluster.every_rank_gets_its_slot(peers_work=True)
    cluster.peers_that_work_catch_up()
    assert cluster.replicated == (SaveId(2, 1), 1)


def test_a_save_that_a_lost_node_has_torn_makes_way_before_the_whole_one():
    cluster = after_a_save_that_only_some_replicated(2)
    cluster.restart_job(lost={1}, joining=1, turn=0)
    for _ in range(2):
        cluster.train(0)
    assert (cluster.sealed[0], cluster.whole(cluster.agents)) == (1, [SaveId(1, 1)])


def test_replicas_that_came_after_their_verdict_to_a_wiped_node_do_not_block_later_ones():
    def seal_of(sequence, rank):
        return pb.Seal(attempt=1, sequence=sequence, rank=rank, world_size=2, node_ranks=[rank], replicas=1)

    ledger = Ledger(pb.Run())
    ledger.admit(pb.Trainer(attempt=1, node_ranks=[1], peering=pb.Peering(wards=[0])))
    for sequence in (1, 2):
        ledger.decide(SaveId(1, sequence), "It was lost.")
        ledger.seal_replica(ledger.add(0, replica=True), seal_of(sequence, 0))
    ledger.seal(ledger.add(1), seal_of(3, 1))
    assert slot_choice.may_add_replica_slot(ledger, 0)
    ledger.seal_replica(ledger.add(0, replica=True), seal_of(3, 0))
    ledger.decide(SaveId(1, 3), "")
    assert slot_choice.choose_replica_slot(ledger, 0)
