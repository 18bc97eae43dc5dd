"""Which install the object store worker runs from, and how it is replaced."""

import json
import sys
import threading
from dataclasses import replace

import pytest

import flashckpt
from compatibility.test_mixed_versions import versions  # noqa: F401
from flashckpt import Checkpointer
from flashckpt_agent.object_store_worker import wire
from flashckpt_proto.helper_threads import Task
from flashckpt_proto.storage.access import Access
from flashckpt_proto.storage.install import Install
from harness.states import assert_same, stamped

AGENT_WITH_ANOTHER_INSTALL = """import sys
{}
from flashckpt_agent.__main__ import main
main()"""


def access_with(**changes):
    return replace(Access.of_this_process({}), install=replace(Install.of_this_process(), **changes)).encode()


def without_s3fs(folder):
    """Returns an entry for `sys.path` that makes the import of s3fs fail."""
    (folder / "s3fs.py").write_text("raise ImportError")
    return str(folder)


def save_and_load(url):
    with Checkpointer(url) as checkpointer:
        checkpointer.save_checkpoint(1, stamped(1)).wait()
    assert_same(flashckpt.load(url), stamped(1))


@pytest.mark.parametrize("flaw", ["lacks s3fs", "is deleted"])
def test_a_job_saves_whatever_ails_the_agents_own_install(mock_s3, node, tmp_path, flaw):
    change = {
        "lacks s3fs": f"sys.path.insert(0, {without_s3fs(tmp_path)!r})",
        "is deleted": f"sys.executable = {str(tmp_path / 'python')!r}",
    }[flaw]
    agent = node.start_agent(program=["-c", AGENT_WITH_ANOTHER_INSTALL.format(change)])
    save_and_load(mock_s3.url)
    assert agent.poll() is None


def test_a_released_agent_takes_an_access_that_names_an_install(mock_s3, node, versions, cold_starts):  # noqa: F811
    agent = versions["old"].start_agent(node)
    save_and_load(mock_s3.url)
    assert agent.poll() is None


@pytest.mark.parametrize("case", ["no interpreter", "no s3fs", "other calls", "released"])
def test_the_agents_install_serves_where_the_trainers_cannot(mock_s3, through_worker, tmp_path, case):
    (other := tmp_path / "other-version").write_text(
        f"#!{sys.executable}\nimport os\nos.write(0, {wire.READY + b'0'!r})\nos.read(0, 1)\n"
    )
    other.chmod(0o755)
    access = {
        "no interpreter": access_with(executable=str(tmp_path / "python")),
        "no s3fs": access_with(path=[without_s3fs(tmp_path), *sys.path]),
        "other calls": access_with(executable=str(other)),
        "released": json.dumps([Access.of_this_process({}).environment, "/", {}]),
    }[case]
    assert through_worker(mock_s3.url, access).claim("mark")


def test_with_no_install_that_starts_the_error_is_not_that_of_a_missing_file(
    mock_s3, through_worker, tmp_path, monkeypatch
):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    with pytest.raises(OSError, match="neither from the trainer's install") as raised:
        through_worker(mock_s3.url).read("file", 9)
    assert not isinstance(raised.value, FileNotFoundError)


def test_an_install_too_long_for_a_variable_is_left_out():
    assert Access.decode(access_with(path=["/folder"] * 20_000)).install is None


def test_the_worker_has_the_variables_of_the_trainers_install(mock_s3, through_worker, monkeypatch):
    monkeypatch.setenv("PYTHONUSERBASE", "/the/agents")
    variables = {**Install.of_this_process().variables, "PATH": "/the/trainers"}
    del variables["PYTHONUSERBASE"]
    through_worker(mock_s3.url, access_with(variables=variables)).list()
    (worker,) = through_worker.workers()
    assert (worker.environ()["PATH"], worker.environ().get("PYTHONUSERBASE")) == ("/the/trainers", None)


def test_a_call_that_fails_with_an_old_worker_leaves_the_new_one_running(mock_s3, through_worker):
    folder, arrived, released = through_worker(mock_s3.url), threading.Event(), threading.Event()

    def hold_the_first(*_):
        if not arrived.is_set():
            arrived.set()
            released.wait(60)

    mock_s3.before = hold_the_first
    call = Task(folder.list).start()
    assert arrived.wait(60)
    (old,) = through_worker.workers()
    folder.store.stop()
    folder.list()
    (new,) = through_worker.workers() - {old}
    old.kill()
    assert call.result() == []
    released.set()
    assert through_worker.workers() - {old} == {new}
