"""A seeded campaign of kills, stopped processes, duplicate jobs, disk troubles and lost nodes."""

import os

import pytest

from harness import chaos_events as events
from harness import hooks
from harness.campaign import RANKS, Campaign
from harness.oracle import check_history

# How often a round of the long campaign has each event. The short one has each once.
ROUND = {
    events.kill_trainer: 12,
    events.kill_agent: 3,
    events.kill_launcher: 1,
    events.stop_trainer: 2,
    events.stop_agent: 1,
    events.duplicate_on_the_same_nodes: 2,
    events.duplicate_on_other_nodes: 2,
    events.fill_disk: 2,
    events.hang_share: 1,
    events.lose_node: 2,
    events.wipe_node: 1,
}
LONG_ROUNDS = int(os.environ.get("CHAOS_ROUNDS", 5))


@pytest.mark.parametrize(
    "rounds", [0, pytest.param(LONG_ROUNDS, marks=pytest.mark.long)], ids=["short", "long"]
)
def test_nothing_is_torn_lost_hung_or_left_behind(tmp_path, nodes, monkeypatch, rounds):
    seed = int(os.environ.get("CHAOS_SEED", 1))
    campaign = Campaign(tmp_path, nodes(4), seed)
    for name, value in hooks.environment(hooks.troubled_disk, seed, campaign.control).items():
        monkeypatch.setenv(name, value)

    # One agent lives through these kills, so that a leak would show.
    usages = []
    for kills in (2 + 2 * rounds, 2 + 10 * rounds):
        with campaign.job():
            pass
        for _ in range(kills):
            events.kill_trainer(campaign, spare_agent=True)
        usages.append(campaign.usage())
    early, late = usages

    schedule = [event for event, count in ROUND.items() for _ in range(count * rounds or 1)]
    campaign.choices.shuffle(schedule)
    for event in schedule:
        event(campaign)
    campaign.finish()

    restores = check_history(campaign.history, RANKS, campaign.setbacks)
    print(f"seed {seed}: {restores} restores")
    for kind, count in sorted(campaign.counts.items()):
        print(f"{count:6} {kind}")
    print(f"one agent's pid, private bytes and descriptors: {early}, then {late}")
    assert len(+campaign.counts) == len(ROUND)
    assert restores > len(schedule) / 2
    assert late[0] == early[0]
    assert late[1] < early[1] + 15_000_000
    assert late[2] <= early[2] + 8
