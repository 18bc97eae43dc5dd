"""The account of a run's time, from journals whose right result is known."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch

from flashckpt import MEMORY, Checkpointer
from flashckpt_proto import goodput
from flashckpt_proto.formats import journal
from flashckpt_proto.formats.journal import Stretch
from flashckpt_proto.storage import open_folder
from harness import until
from harness.scraping import free_port, scrape

# A step takes a second. The first job is killed after step 104, of which its entry knows only 100.
KILLED = Stretch(1, restore_began=1000.0, began=1000.0, last_step=100, last_saved=1100.0)
DIVERGED = Stretch(2, "", "rank 1 <died>\x1b[2J", 1106.0, 1109.0, 1110.0, 104, "peer", "", 204, 1210.0, 10.0)
FINISHED = Stretch(
    3, "", "exit 1", 1210.0, 1210.0, 1210.0, 184, "disk", "step 204", 284, 1310.0, 0.0, True, True
)
NEXT_DAY = Stretch(4, restore_began=9000.0, began=9000.0, first_step=284, last_step=294, last_saved=9010.0)


def test_each_second_is_counted_once():
    report = goodput.account([KILLED, DIVERGED, FINISHED, NEXT_DAY])
    expected = {
        "training": 286,
        "stalls": 10,
        "detection": 2,
        "restart": 3,
        "restore": 1,
        "repeated_steps": 18,
    }
    assert report.seconds == pytest.approx(expected)
    assert [(each.reached_step, each.resumed_step) for each in report.incidents] == [(104, 104), (204, 184)]
    assert [sum(each.lost.values()) for each in report.incidents] == pytest.approx([6, 18])


def test_the_command_gives_a_table_json_and_a_picture(folder, tmp_path):
    def report(*arguments):
        command = [sys.executable, "-m", "flashckpt", "report", folder, *arguments]
        return subprocess.run(command, capture_output=True, text=True)

    Checkpointer(folder).close()
    assert report().returncode == 3
    for stretch in (KILLED, DIVERGED, FINISHED):
        journal.write(open_folder(folder), [stretch], is_first=True)
    (folder / "_flashckpt/journal/9.json").write_text('[{"attempt": "damaged"')
    table = report("--svg", tmp_path / "timeline.svg").stdout
    assert "Goodput 89.0%" in table and r"rank 1 <died>\x1b[2J" in table
    assert len(ElementTree.parse(tmp_path / "timeline.svg").findall("{*}circle")) == 2
    assert json.loads(report("--json").stdout)["goodput"] == pytest.approx(276 / 310)


def test_the_agent_of_rank_0_serves_the_goodput(folder, node):
    node.start_agent("--metrics", str(port := free_port()))
    with Checkpointer(folder) as ckpt:
        for stretch in (KILLED, DIVERGED, FINISHED):
            journal.write(open_folder(folder), [stretch], is_first=True)
        assert until(lambda: scrape(port).get(("goodput_ratio", ckpt.directory))) == pytest.approx(276 / 310)


def test_the_journal_is_bounded(folder, monkeypatch):
    monkeypatch.setattr(journal, "ATTEMPTS_KEPT", 2)
    for step in range(1, 6):
        with Checkpointer(folder) as ckpt:
            ckpt.restore(state := {"w": torch.zeros(2)})
            ckpt.save_checkpoint(step, state, MEMORY)
    assert len(list((folder / "_flashckpt/journal").iterdir())) == 3
    assert [(each.first_step, each.last_step) for each in journal.read(open_folder(folder))][-2:] == [
        (3, 4),
        (4, 5),
    ]
