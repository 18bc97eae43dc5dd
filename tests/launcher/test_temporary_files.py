"""The launcher's files in folders that a cleaner empties, or that have no inode left."""

import contextlib
import itertools
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import until


def test_a_restart_outlasts_a_cleaner_of_the_temporary_folder(launch, tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    run = launch("--max-restarts=1", "--tee=2", "idle.py", env={"TMPDIR": str(temporary)})
    run.pid_of()
    shutil.rmtree(temporary)
    run.kill_worker()
    run.expect("restart 1: rank 0 was killed by SIGKILL; resumed step 7")
    (tmp_path / "finish").touch()
    run.succeeds()
    assert not list(temporary.glob("flashckpt-run-*"))


def with_few_inodes(count, *folders):
    """Returns the words before a command that give it a small file system of its own in each folder."""
    mounts = [f'mount -t tmpfs -o nr_inodes={count},mode=700 none "{folder}"' for folder in folders]
    wrapper = ["unshare", "-rm", "sh", "-c", " && ".join([*mounts, 'exec "$@"']), "sh"]
    for folder in folders:
        folder.mkdir()
    if not shutil.which("unshare") or subprocess.run([*wrapper, "true"], capture_output=True).returncode:
        pytest.skip("needs user namespaces")
    return wrapper


def use_up_inodes(folder):
    with contextlib.suppress(OSError):
        for number in itertools.count():
            (folder / f"filler-{number}").touch()


def free_inodes(folder):
    for filler in folder.glob("filler-*"):
        filler.unlink()


def test_a_start_without_inodes_names_the_folder_and_the_remedy(launch, node):
    run = launch("idle.py", wrapper=with_few_inodes(1, node.runtime))
    assert run.wait() == 1
    run.expect(f"Cannot make files in {node.runtime}: No space left .* inodes .* FLASHCKPT_RUNTIME_DIR")
    assert "Traceback" not in run.output


def test_a_restart_and_a_new_agent_wait_for_inodes(launch, node, tmp_path):
    folders = tmp_path / "tmp", node.runtime
    wrapper = with_few_inodes(60, *folders)
    run = launch("--max-restarts=1", "idle.py", env={"TMPDIR": str(folders[0])}, wrapper=wrapper)
    run.pid_of()
    temporary, runtime = (Path(f"/proc/{run.process.pid}/root{folder}") for folder in folders)
    use_up_inodes(temporary)
    use_up_inodes(runtime)
    (runtime / "agent-v1.lock").rename(runtime / "filler-lock")  # the agent ends, and the next needs a file
    run.expect("the agent does not answer: .*No space left")
    run.kill_worker()
    for folder, seen_inside in zip(folders, (temporary, runtime)):
        run.expect(f"the restart waits for up to .* Cannot make files in {folder}: No space left")
        free_inodes(seen_inside)
    run.expect("restart 1: rank 0 was killed by SIGKILL; resumed step 7")
    until(node.agents)
    (tmp_path / "finish").touch()
    run.succeeds()


@pytest.mark.long
def test_a_restart_that_never_gets_room_ends_the_job_with_the_cause(launch, rendezvous, tmp_path):
    logs = tmp_path / "logs"
    run = launch(
        *rendezvous("c10d", conf="join_timeout=10"), "--max-restarts=1", "--log-dir", logs, "idle.py"
    )
    run.pid_of()
    shutil.rmtree(logs)
    logs.touch()
    run.kill_worker()
    assert run.wait() == 1
    run.expect(f"the workers cannot restart. Cannot make files in {logs}: .* --log-dir")
