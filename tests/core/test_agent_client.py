"""The typed client of the agent."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import pytest

from flashckpt.session import agent_client
from flashckpt_proto import runtime
from flashckpt_proto.errors import OutdatedAgentError
from flashckpt_proto.rpc import agent_pb2 as pb


def test_the_client_declares_every_rpc_with_its_reply():
    declared = {
        rpc.name: rpc.reply_type.DESCRIPTOR
        for rpc in vars(agent_client).values()
        if isinstance(rpc, agent_client._Rpc)
    }
    assert declared == {rpc.name: rpc.output_type for rpc in pb.DESCRIPTOR.services_by_name["Agent"].methods}


def test_an_rpc_that_the_agent_lacks_asks_for_a_newer_agent(node):
    folder = runtime.open_private(node.runtime)
    server = grpc.server(ThreadPoolExecutor(1))  # it implements no RPC
    server.add_insecure_port(runtime.socket_address(folder))
    server.start()
    try:
        with (
            closing(agent_client.AgentClient()) as agent,
            pytest.raises(OutdatedAgentError, match=r"newer agent.*no Warm call.*SIGTERM"),
        ):
            agent.warm(pb.WarmRequest())
    finally:
        server.stop(None).wait()
        os.close(folder)
