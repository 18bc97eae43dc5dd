import signal
import time

import psutil
import pytest

from flashckpt import MEMORY, Checkpointer
from flashckpt.session.agent_client import AgentClient
from harness import until
from harness.states import stamped

AGENT = """
import signal
signal.signal(signal.SIGHUP, signal.{})
from flashckpt_agent.__main__ import main
main()
"""


def suspend(agent):
    until(lambda: AgentClient().status())
    agent.send_signal(signal.SIGSTOP)
    until(lambda: psutil.Process(agent.pid).status() == psutil.STATUS_STOPPED)
    time.sleep(0.5)  # it takes a pause that outlasts a tick of its loop
    agent.send_signal(signal.SIGCONT)


def test_a_suspended_agent_goes_on(node):
    agent = node.start_agent()
    for _ in range(3):
        suspend(agent)
    assert AgentClient().status().pid == agent.pid


@pytest.mark.parametrize("under_nohup", [False, True])
def test_a_hang_up_is_a_stop_with_a_rescue_except_under_nohup(node, folder, under_nohup):
    agent = node.start_agent(program=["-c", AGENT.format("SIG_IGN" if under_nohup else "SIG_DFL")])
    with Checkpointer(folder) as ckpt:
        ckpt.save_checkpoint(1, stamped(1), MEMORY)
        ckpt.wait()
        agent.send_signal(signal.SIGHUP)
        if under_nohup:
            suspend(agent)
            assert AgentClient().status().pid == agent.pid and not (folder / "step-1").exists()
        else:
            assert agent.wait() == 0 and list(folder.glob("step-1/*.manifest.json"))
