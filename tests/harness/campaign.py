"""The state of a chaos campaign: its run, nodes and jobs, and the checks between events and at the end."""

import random
import signal
import time
from collections import Counter
from contextlib import contextmanager, suppress

import psutil

from flashckpt_proto import runtime
from harness import Job, endless, oracle, until

RANKS = 2
HUNG_AFTER = 60


class Campaign:
    def __init__(self, home, nodes, seed):
        self.home, self.folder = home, home / "run"
        self.history, self.control = home / "history", home / "control"
        self.history.mkdir()
        self.control.mkdir()
        self.nodes, self.choices, self.counts = nodes, random.Random(seed), Counter()
        self.placement = nodes[:1] * RANKS  # the node of each rank
        self.setbacks = {}  # see `oracle.check_history`
        self._jobs = []
        self._broken = set()  # the jobs that have lost a rank

    @property
    def arguments(self):
        """Those of the functions in `endless`."""
        return self.folder, self.history, self.control

    def attempt(self):
        return max(oracle.attempts(self.history), default=0)

    def completed(self, attempt):
        return oracle.completed(self.history, attempt, RANKS)

    def newest(self, attempt, kind):
        """The highest step of which a rank of this attempt has noted `kind`, or 0."""
        return max((numbers[0] for numbers in oracle.noted(self.history, attempt, kind, RANKS)), default=0)

    def newest_on_disk(self):
        return max((save["attempt"], save["step"]) for save in until(lambda: oracle.manifests(self.folder)))

    def wait_for(self, condition):
        """Fails at once if a rank ends meanwhile, and otherwise when the wait counts as a hang."""

        def has_come_true():
            self._check_ranks()
            return condition()

        return until(has_come_true, HUNG_AFTER)

    def wait_for_progress(self, *, after_attempt=0):
        """Waits for two more saves, because the first may have been under way already."""
        self.wait_for(lambda: self.attempt() > after_attempt)
        attempt = self.attempt()
        step = self.completed(attempt)
        self.wait_for(lambda: self.completed(attempt) > (step + 1 if step else 0))
        time.sleep(self.choices.uniform(0, 0.05))

    def wait_for_next(self, kind):
        """Waits until the newest job notes `kind` of a save that it has not made yet."""
        attempt = self.attempt()
        step = self.newest(attempt, "sealed") + 1
        self.wait_for(lambda: self.newest(attempt, kind) > step)

    @contextmanager
    def job(self, function=endless.train, *arguments, wait=True):
        """Runs a job on `placement` during the block, which with `wait` starts once the job saves."""
        before = self.attempt()
        with Job(self.placement, function, *self.arguments, *arguments) as job:
            self._jobs.append(job)
            if wait:
                self.wait_for_progress(after_attempt=before)
            yield job
            self._check_ranks()
            self._jobs.remove(job)
            self._broken.discard(job)
            job.kill()
            for log in job.folder.glob("*.log"):  # the survivor's complaints
                log.unlink()
        if not self._jobs:
            self.check_disk(since=before)

    def kill_rank(self, job, rank):
        """Kills one rank. The other may fail from then on."""
        self._check_ranks()
        self._broken.add(job)
        job.kill(rank)

    @contextmanager
    def disk_is(self, trouble):
        (self.control / trouble).touch()
        try:
            yield
        finally:
            (self.control / trouble).unlink()

    def check_disk(self, since=0):
        def lost():
            return oracle.lost_disk_saves(self.history, RANKS, self.folder, endless.KEEP_LAST, since)

        with suppress(AssertionError):
            until(lambda: not lost(), 5)  # a listing is no snapshot, and an agent may still be committing
            return
        raise AssertionError(f"the DISK saves {lost()} are lost; there are {oracle.manifests(self.folder)}")

    def usage(self):
        """The pid, private bytes and descriptors of rank 0's agent, once it has seen the trainers go."""
        node = self.placement[0]
        until(lambda: not list(node.runtime.glob("*.lease-*")))
        (agent,) = map(psutil.Process, until(lambda: len(found := node.agents()) == 1 and found))
        return agent.pid, agent.memory_full_info().uss, agent.num_fds()

    def finish(self):
        """Ends the run well, and checks that nothing is left behind."""
        for node in self.nodes:
            assert len(node.segments()) <= 4 * RANKS + 4
            if node not in self.placement and node.runtime.exists():
                if not node.agents():
                    node.start_agent(program=["-m", "flashckpt_agent"])
                node.kill_agent(signal.SIGTERM)
        with Job(self.placement, endless.finish, *self.arguments) as job:
            job.results(HUNG_AFTER)
        self.check_disk()
        for node in self.nodes:
            assert not node.segments(), node.segments()
            if node.agents():  # it sweeps the files of trainers that died before they could call it
                until(lambda node=node: not [*node.runtime.glob("*.lease-*"), *node.runtime.glob("*.draft")])
            node.kill_agent(signal.SIGTERM)
            assert (left := {path.name for path in node.runtime.glob("*")}) <= {runtime.LOCK, runtime.LOG}, (
                left
            )
        assert not [process.cmdline() for process in self.processes()]
        assert not list(self.home.glob("flashckpt-run-*"))
        assert not list(self.folder.rglob("*.tmp-*"))
        kept = {f"step-{save['step']}" for save in oracle.manifests(self.folder)}
        # An empty folder may stay, because no agent can tell it from one that another node has just made.
        assert {path.parent.name for path in self.folder.glob("step-*/*")} == kept
        assert len(kept) <= endless.KEEP_LAST + 1

    def _check_ranks(self):
        for job in self._jobs:
            if job not in self._broken:
                assert all(process.is_alive() for process in job.processes), job.output(0) + job.output(1)

    def processes(self):
        """The living processes that were started for any of the nodes."""
        folders, found = {str(node.runtime) for node in self.nodes}, []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("FLASHCKPT_RUNTIME_DIR") in folders:
                    found.append(process)
        return found
