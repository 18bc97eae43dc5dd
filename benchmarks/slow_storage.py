"""The requests and the time of a commit and of a restart, for 1,024 ranks on a store that answers in 30 ms.

    python benchmarks/slow_storage.py [--ranks 1024] [--saves 100] [--latency 0.03]

The indexes are those of `scale.py`'s 7B model, on nodes of eight ranks. The store is simulated: it lists and
deletes 1,000 names a request, as S3 does, and takes any number of requests at once. The agent's persister and
the trainer's joining and restorer are the product's own. Exits with 1 if a commit takes more than 5 s, or a
restart's way to its first byte more than 2 s.
"""

import argparse
import errno
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import scale
from suite.processes import run_in_child

from flashckpt.options import LOCAL
from flashckpt.restore.records import Request
from flashckpt.restore.restorer import Restorer
from flashckpt.session import claim
from flashckpt.session.group import Group
from flashckpt_agent.counters import Counters
from flashckpt_agent.disk.commit import check_run
from flashckpt_agent.memory.segments import Segments
from flashckpt_agent.run import Run
from flashckpt_proto.formats import folder as formats
from flashckpt_proto.formats import names
from flashckpt_proto.formats.index import Index
from flashckpt_proto.formats.manifest import Manifest
from flashckpt_proto.rpc import agent_pb2 as pb
from flashckpt_proto.saves import SaveId
from flashckpt_proto.storage.objects import ObjectFolder, Reader

URL, PAGE = "s3://bucket/run", 1000
COMMIT_SECONDS, RESTART_SECONDS = 5.0, 2.0


class SlowStore:
    """A `Store` in memory, in which a sparse file stands for each data file."""

    access = ""

    def __init__(self) -> None:
        self.latency = 0.0
        self.requests: list[str] = []
        self.folders: defaultdict[str, dict[str, bytes | Path]] = defaultdict(dict)

    def add(self, url: str, content: bytes | Path = b"") -> None:
        folder, _, name = url.rpartition("/")
        self.folders[folder][name] = content

    def size(self, url: str) -> int:
        content = self._find("size", url)
        return content.stat().st_size if isinstance(content, Path) else len(content)

    def get(self, url: str, start: int, end: int) -> bytes:
        if not isinstance(content := self._find("get", url), Path):
            return content[start:end]
        with content.open("rb") as file:
            file.seek(start)
            return file.read(end - start)

    def put(self, url: str, size: int, read: Reader) -> None:
        self._request("put")
        self.add(url, read(size))

    def claim(self, url: str) -> bool:
        self._request("put")
        folder, _, name = url.rpartition("/")
        is_new = name not in self.folders[folder]
        self.add(url)
        return is_new

    def delete(self, url: str) -> None:
        self.delete_all([url])

    def delete_all(self, urls: Sequence[str]) -> None:
        for _ in range(0, len(urls), PAGE):
            self._request("delete")
        for folder, _, name in (url.rpartition("/") for url in urls):
            self.folders[folder].pop(name, None)

    def list(self, url: str) -> list[str]:
        below = (name.removeprefix(f"{url}/") for name, files in self.folders.copy().items() if files)
        found = [*self.folders.get(url, ()), *{name.split("/")[0] for name in below if "://" not in name}]
        for _ in range(0, max(len(found), 1), PAGE):
            self._request("list")
        return found

    def _find(self, kind: str, url: str) -> bytes | Path:
        self._request(kind)
        folder, _, name = url.rpartition("/")
        if name not in self.folders[folder]:
            raise FileNotFoundError(errno.ENOENT, "the store does not have it")
        return self.folders[folder][name]

    def _request(self, kind: str) -> None:
        self.requests.append(kind)
        time.sleep(self.latency)


def add_history(store: SlowStore, seal: pb.Seal, saves: int) -> None:
    """Adds committed saves of an earlier attempt. Only their manifests have any content."""
    store.add(f"{URL}/{names.RUN_FOLDER}/id-{seal.run_id}")
    template = Manifest(seal.run_id, 0, 0, 0, seal.world_size, False, seal.time, 0, "")
    for number in range(1, saves + 1):
        save, name = SaveId(0, number), names.step_folder(1000 + number)
        files = (
            names.save_file(save, kind, r)
            for r in range(seal.world_size)
            for kind in (names.DATA, names.INDEX)
        )
        store.folders[f"{URL}/{name}"] = dict.fromkeys([*files, names.METADATA], b"")
        manifest = replace(template, sequence=number, step=1000 + number)
        store.add(f"{URL}/{name}/{names.save_file(save, names.MANIFEST)}", manifest.encode())
        store.add(f"{URL}/{names.RUN_FOLDER}/{names.FOLDER_RECORDS}/{names.folder_record(save, name)}")


def agent(store: SlowStore, root: Path, seal: pb.Seal, saves: int) -> Run:
    policy = pb.Run(directory=URL, id=seal.run_id, keep_last=saves, timeout=600)
    run = Run(policy, ObjectFolder(URL, store), Segments(root, root, None), threading.Lock(), Counters())
    run.join(trainer := pb.Trainer(run=policy, attempt=1, rank=seal.rank, node_ranks=seal.node_ranks))
    run.ledger.admit(trainer)
    return run


def commit(run: Run, seals: list[pb.Seal]) -> None:
    """Takes one node from the moment when all parts are in the store until its trainers would hear of it."""
    with run.slots.changed:
        for seal in seals:
            run.ledger.seal(run.ledger.add(seal.rank), seal)
        run.wake()
        run.flush(time.monotonic() + 600)
    assert run.progress(SaveId.of(seals[0])).committed and not run.persister.last_error


def restart(store: SlowStore, ranks: int) -> None:
    """Makes rank 0's requests from `Checkpointer(...)` until it has read from its data file."""
    folder = ObjectFolder(URL, store)
    run_id = claim.run_id(folder)
    attempt = claim.claim_run(folder, run_id, 0).attempt
    assert run_id in formats.run_ids(folder) and attempt in formats.attempts(folder)
    check_run(folder, run_id)
    latest = Restorer(Request(template=False), folder, Group(LOCAL, 600), 0, ranks, 1).latest()
    assert latest and latest.step == 2


def simulate(
    ranks: int, saves: int, latency: float, layers: int = 32
) -> dict[str, tuple[float, Counter[str]]]:
    """Returns the seconds and the requests of each event."""
    store, found = SlowStore(), {}

    def measure(event: str, work: Callable[[], None]) -> None:
        store.requests, store.latency, started = [], latency, time.monotonic()
        work()
        found[event] = time.monotonic() - started, Counter(store.requests)

    with tempfile.TemporaryDirectory() as temporary:
        run_in_child(partial(scale.save, root := Path(temporary), ranks, layers))

        def seals(step: int, node: int) -> list[pb.Seal]:
            of_node = range(node * scale.NODE_RANKS, (node + 1) * scale.NODE_RANKS)
            paths = (
                root / names.step_folder(step) / names.save_file(SaveId(1, step), names.INDEX, r)
                for r in of_node
            )
            return [Index("", path.read_bytes()).seal for path in paths]

        add_history(store, seals(1, 0)[0], saves)
        first, other = (agent(store, root, seals(1, node)[0], saves) for node in (0, 1))
        for step, event in ((1, "first commit"), (2, "later commit")):
            for path in (root / names.step_folder(step)).iterdir():
                store.add(f"{URL}/{path.relative_to(root)}", path)
            measure(event, partial(commit, first, seals(step, 0)))
        measure("each other node", partial(commit, other, seals(2, 1)))
        measure("restart", partial(restart, store, ranks))
        store.folders.pop(f"{URL}/{names.RUN_FOLDER}/{names.FOLDER_RECORDS}")
        measure("restart with no records", partial(restart, store, ranks))
    assert sum(names.parse_step(name) is not None for name in store.list(URL)) == saves
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, default=1024, choices=[2**power for power in range(4, 11)])
    parser.add_argument("--saves", type=int, default=100)
    parser.add_argument("--latency", type=float, default=0.03)
    parser.add_argument("--layers", type=int, default=32)
    found = simulate(**vars(parser.parse_args()))
    for event, (seconds, requests) in found.items():
        kinds = ", ".join(f"{count:,} {kind}" for kind, count in requests.most_common())
        print(f"{event:26}{seconds:6.2f} s{requests.total():7,} requests: {kinds}")
    slowest_commit = max(found["first commit"][0], found["later commit"][0])
    sys.exit(int(slowest_commit > COMMIT_SECONDS or found["restart"][0] > RESTART_SECONDS))


if __name__ == "__main__":
    main()
