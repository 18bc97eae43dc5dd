"""The versions of flashckpt that a run compares: this working tree, and optionally an earlier commit."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from suite.names import BASELINE, OURS

REPOSITORY = Path(__file__).resolve().parents[2]
_PACKAGE_FOLDERS = ("agent", "client", "proto")


@dataclass(frozen=True)
class Version:
    name: str
    source: Path

    def activate(self, root: Path) -> None:
        """Makes this process import this version's source, and start an agent of its own from it."""
        if "flashckpt" in sys.modules:
            raise RuntimeError("flashckpt was imported before a version was chosen.")
        paths = [str(self.source / folder) for folder in _PACKAGE_FOLDERS]
        sys.path[:0] = paths
        inherited = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        os.environ["PYTHONPATH"] = os.pathsep.join([*paths, *inherited])
        os.environ["FLASHCKPT_RUNTIME_DIR"] = str(root / f"runtime-{self.name}")


CURRENT = Version(OURS, REPOSITORY)


def commit_id(revision: str) -> str:
    """Returns the short id of a git revision. Raises ValueError if the repository has no such commit."""
    found = _git("rev-parse", "--short=7", "--verify", "--end-of-options", f"{revision}^{{commit}}")
    if found.returncode:
        raise ValueError(f"git knows no commit {revision!r} in {REPOSITORY}")
    return found.stdout.decode().strip()


def export_baseline(commit: str, folder: Path) -> Version:
    """Writes a commit's packages into `folder`, and compiles them so that no timed start has to."""
    archive = _git("archive", commit, *_PACKAGE_FOLDERS)
    archive.check_returncode()
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)
    return Version(BASELINE, folder)


def _git(*arguments: str) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(["git", "-C", REPOSITORY, *arguments], capture_output=True)
