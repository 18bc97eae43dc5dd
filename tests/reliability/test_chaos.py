"""Seeded random kills of trainers, agents and launchers, over a disk that stalls."""

import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest

from harness import Job, endless, hooks, until
from harness.nodes import ended
from harness.oracle import attempts, check_history, completed

RANKS = 2
HUNG_AFTER = 90


class Campaign:
    def __init__(self, home, nodes, seed):
        self.folder, self.history, self.log = home / "run", home / "history", home / "launcher.log"
        self.history.mkdir()
        self.nodes, self.choices, self.kills = nodes, random.Random(seed), Counter()

    def position(self):
        newest = max(attempts(self.history), default=0)
        return newest, completed(self.history, newest, RANKS)

    def wait_for_progress(self, *, after_attempt=0):
        """Two more saves, because the first may have been under way already."""
        attempt, step = self.position()

        def moved():
            now = self.position()
            return now[0] > after_attempt and now[1] > (step + 1 if now[0] == attempt else 0)

        until(moved, HUNG_AFTER)
        time.sleep(self.choices.uniform(0, 0.05))

    def kill_agent(self, nodes):
        self.kills["agent"] += bool(self.choices.choice(nodes).kill_agent())

    def forked_job(self, *, spare_agent=False):
        nodes = self.nodes[:1] * RANKS if spare_agent else self.placement
        before = self.position()[0]
        with Job(nodes, endless.train, self.folder, self.history) as job:
            if self.choices.random() < 0.25:  # while it starts or restores
                time.sleep(self.choices.uniform(0, 0.25))
            else:
                self.wait_for_progress(after_attempt=before)
                while not spare_agent and self.choices.random() < 0.25:
                    self.kill_agent(nodes)
                    self.wait_for_progress()
            assert all(process.is_alive() for process in job.processes), job.output(0) + job.output(1)
            job.kill(self.choices.randrange(RANKS))
            self.kills["trainer"] += 1
            if not spare_agent and self.choices.random() < 0.25:
                self.kill_agent(nodes)
            time.sleep(self.choices.uniform(0, 0.03))
            job.kill()
            for log in job.folder.glob("*.log"):  # the survivor's complaints
                log.unlink()

    def launched_job(self):
        command = [sys.executable, "-m", "flashckpt", "run", "--standalone", "--local-addr=127.0.0.1"]
        command += [
            f"--nproc-per-node={RANKS}",
            "--max-restarts=100",
            endless.__file__,
            self.folder,
            self.history,
        ]
        path = os.pathsep.join([os.environ["PYTHONPATH"], str(Path(__file__).parents[1])])
        environment = {**os.environ, **self.nodes[0].env, "PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo"}
        before, workers = self.position()[0], []
        with self.log.open("w") as log:
            launcher = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
        try:
            while True:
                self.wait_for_progress(after_attempt=before)
                workers = [p.pid for p in psutil.Process(launcher.pid).children() if "RANK" in p.environ()]
                if (luck := self.choices.random()) < 0.6:
                    break
                if luck < 0.8:
                    self.kill_agent(self.nodes[:1])
                else:
                    before = self.position()[0]
                    os.kill(self.choices.choice(workers), signal.SIGKILL)
                    self.kills["trainer"] += 1
        finally:
            launcher.kill()
            launcher.wait()
        self.kills["launcher"] += 1
        if self.choices.random() < 0.3:
            self.kill_agent(self.nodes[:1])
        assert len(workers) == RANKS
        until(lambda: all(map(ended, workers)), HUNG_AFTER)

    def run_until(self, kills, job):
        while self.kills.total() < kills:
            job()

    def usage(self):
        """Of the agent, once it has noticed that the trainers are gone."""
        until(lambda: not list(self.nodes[0].runtime.glob("*.lease-*")))
        (agent,) = map(psutil.Process, until(lambda: len(found := self.nodes[0].agents()) == 1 and found))
        return agent.pid, agent.memory_full_info().uss, agent.num_fds()


@pytest.mark.parametrize("kills", [20, pytest.param(1000, marks=pytest.mark.long)])
def test_nothing_is_torn_lost_or_hung(tmp_path, nodes, monkeypatch, cold_starts, kills):
    seed = int(os.environ.get("CHAOS_SEED", 1))
    for name, value in hooks.environment(hooks.stall_disk, seed).items():
        monkeypatch.setenv(name, value)
    campaign = Campaign(tmp_path, nodes(2), seed)
    campaign.placement = campaign.nodes[:1] * RANKS
    campaign.run_until(0.1 * kills, campaign.launched_job)
    campaign.run_until(0.4 * kills, campaign.forked_job)
    # One agent now lives through all the kills, so that a leak would show.
    campaign.run_until(0.45 * kills, lambda: campaign.forked_job(spare_agent=True))
    early = campaign.usage()
    campaign.run_until(0.65 * kills, lambda: campaign.forked_job(spare_agent=True))
    late = campaign.usage()
    # Rank 1 moves to another node, and gets its part by way of the disk.
    campaign.placement = campaign.nodes
    campaign.run_until(kills, campaign.forked_job)

    restores = check_history(campaign.history, RANKS)
    print(f"kills: {dict(campaign.kills)}; restores: {restores}; steps: {campaign.position()[1]}")
    print(f"one agent's pid, private bytes and descriptors: {early}, then {late}")
    assert restores > kills / 5
    assert late[0] == early[0]
    assert late[1] < early[1] + 15_000_000
    assert late[2] <= early[2] + 8
    assert all(len(node.segments()) <= 3 * RANKS for node in campaign.nodes)
    assert len(list(campaign.folder.glob("step-*/*.manifest.json"))) <= 6
