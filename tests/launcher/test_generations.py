import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.distributed.elastic.rendezvous.static_tcp_rendezvous import StaticTCPRendezvous

from flashckpt.launcher.generations import Cause, GenerationEnded, Generations, Kind


def test_a_node_does_not_wait_for_its_rank_once_the_attempt_has_ended(port):
    handlers = [StaticTCPRendezvous("127.0.0.1", port, rank, 2, "job", timeout=60) for rank in (0, 1)]
    first, second = (Generations(handler, 2, threading.Event()) for handler in handlers)
    with ThreadPoolExecutor() as pool:
        list(pool.map(Generations.meet, [first, second]))
        waiting = pool.submit(second.next_rendezvous().store.get, "a rank that is never assigned")
        first.end(Cause(Kind.FAILURE, "why"))
        with pytest.raises(GenerationEnded):
            waiting.result()
        assert second.end(Cause(Kind.MEMBERS, "later")).text == "why"
        list(pool.map(Generations.meet, [first, second]))
    ports = {node.next_rendezvous().bootstrap_store_info.master_port for node in (first, second)}
    assert len(ports) == 1 and port not in ports
