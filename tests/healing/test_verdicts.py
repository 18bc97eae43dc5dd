"""The ledger's rules for reviews, under seeded orders of events, and the edges of the scan."""

import math
import random

import pytest
import torch

from flashckpt import MEMORY, Checkpointer
from flashckpt_agent.ledger import Disk, Ledger, slot_choice
from flashckpt_proto.findings import Finding, Health
from flashckpt_proto.formats.slot import Flag, Header, State
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SaveId

SAVES = 12


def one_node_of_two():
    ledger, trainer = (
        Ledger(pb.Run(rescue=True)),
        pb.Trainer(token="t", attempt=1, node_ranks=[0], run=pb.Run(rescue=True)),
    )
    ledger.join(trainer)
    return ledger, trainer


def try_to_save(ledger, trainer, step):
    ledger.begin_save(trainer, save := SaveId(1, step))
    slot = slot_choice.choose_slot(ledger, 0, save) or (slot_choice.may_add_slot(ledger, 0) and ledger.add(0))
    if slot:
        ledger.reserve(slot, save)
        seal = pb.Seal(
            attempt=1, sequence=step, step=step, world_size=2, node_ranks=[0], review=pb.Review(scan=True)
        )
        ledger.seal(slot, seal)


def test_in_any_order_of_events_exactly_the_saves_before_a_turn_for_the_worse_go_to_disk():
    for seed in range(300):
        choices, (ledger, trainer) = random.Random(seed), one_node_of_two()
        health = {step: choices.choice([0, 0, 0, 1, 2]) for step in range(1, SAVES + 1)}
        for _ in range(1000):
            saves, event = list(ledger.saves.values()), choices.randrange(4)
            if event == 0 and len(saves) < SAVES:
                try_to_save(ledger, trainer, len(saves) + 1)
            elif event == 1 and (incomplete := [save for save in saves if not save.complete]):
                ledger.confirm(incomplete[0].id)
            elif event == 2 and (
                unjudged := [save for save in saves if save.complete and save.awaits_verdict]
            ):
                save = choices.choice(unjudged)
                ledger.judge(save.id, Finding(health[save.step]))
            elif event == 3 and (save := ledger.next_write()):
                assert ledger.in_memory(save), seed
                ledger.commit(save)
        written = [save.step for save in ledger.saves.values() if save.disk is Disk.COMMITTED]
        assert len(ledger.saves) == SAVES, seed
        assert written == [step for step in range(1, SAVES) if health[step] < health[step + 1]], seed


def test_a_save_that_waits_for_a_vote_is_rescued_until_a_newer_one_is_on_disk():
    ledger, trainer = one_node_of_two()
    for step in (1, 2):
        try_to_save(ledger, trainer, step)
        ledger.confirm(SaveId(1, step))
    ledger.judge(SaveId(1, 1), Finding())
    assert [save.step for save in ledger.at_risk()] == [1, 2]
    ledger.commit(ledger.saves[SaveId(1, 2)])
    assert ledger.all_written()


def test_a_failed_save_that_a_new_agent_finds_sealed_holds_no_later_slot():
    ledger, run = Ledger(pb.Run()), pb.Run()
    for attempt, step, flags, health in [(1, 1, 0, None), (2, 2, Flag.COMPLETE, 0), (2, 3, Flag.COMPLETE, 0)]:
        seal = pb.Seal(
            attempt=attempt, sequence=step, world_size=2, node_ranks=[0], review=pb.Review(scan=True)
        )
        ledger.adopt(Header(State.SEALED, Flag(flags), pb.SlotRecord(run=run, seal=seal), health))
    ledger.join(pb.Trainer(token="t", attempt=2, node_ranks=[0], run=run))
    ledger.finish_adoption()
    assert slot_choice.choose_slot(ledger, 0, SaveId(2, 4))


def test_a_rank_that_runs_ahead_leaves_a_slot_for_the_job_that_may_oust_it():
    ledger, trainer = one_node_of_two()
    for _ in range(4):
        ledger.add(0)
    for step in range(1, 5):
        try_to_save(ledger, trainer, step)
        ledger.confirm(SaveId(1, 1))
    ledger.join(newer := pb.Trainer(token="n", attempt=2, node_ranks=[0]))
    ledger.begin_save(newer, SaveId(2, 1))
    assert slot_choice.choose_slot(ledger, 0, SaveId(2, 1))


@pytest.mark.parametrize(("owner", "waits"), [(1, True), (2, False)])
def test_a_node_that_the_job_has_left_keeps_no_slot_for_parts_that_may_never_come(owner, waits):
    ledger, trainer = one_node_of_two()
    try_to_save(ledger, trainer, 1)
    ledger.request(SaveId(1, 1))
    ledger.leave(trainer.token, clean=False)
    ledger.note_owner(owner)
    ledger.finish_write(ledger.next_write())
    assert ledger.disk_needs_slots() == waits


@pytest.mark.filterwarnings("ignore:Step .* has a NaN or an infinity")
@pytest.mark.parametrize(
    "dtype", [torch.float8_e5m2, torch.float16, torch.bfloat16, torch.float32, torch.float64]
)
def test_the_scan_takes_the_largest_numbers_for_finite_and_finds_each_other_at_any_edge(folder, dtype):
    sizes, largest = [3, 70_000, 5, 600_000], torch.finfo(dtype).max
    with Checkpointer(folder, rescue=False) as ckpt:
        for step in range(17):
            values = [torch.tensor([largest, -largest], dtype=torch.float64).repeat(size) for size in sizes]
            if step % 2:
                values[step // 4][-(step // 2 % 2)] = (math.nan, math.inf, -math.inf)[step % 3]
            ckpt.save_checkpoint(step, {"w": [each.to(dtype) for each in values]}, MEMORY)
            slots = ckpt._session.offer(hold=False, with_findings=True).slots
            (found,) = (slot.finding for slot in slots if slot.seal.step == step)
            assert (found.health, found.key) == (
                (Health.SUSPECT, f"w.{step // 4}") if step % 2 else (Health.FINITE, "")
            )
