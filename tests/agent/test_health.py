import os

import grpc
import pytest
from grpc_health.v1 import health_pb2 as messages
from grpc_health.v1 import health_pb2_grpc as stubs

from flashckpt import Checkpointer
from flashckpt_proto import runtime
from harness.states import stamped

Request, Reply = messages.HealthCheckRequest, messages.HealthCheckResponse


def test_the_stock_client_sees_it_serve_and_then_stop(node, folder):
    agent = node.start_agent()
    fd = runtime.open_private(node.runtime)
    with grpc.insecure_channel(runtime.socket_address(fd)) as channel, Checkpointer(folder) as ckpt:
        health = stubs.HealthStub(channel)
        for service in ("", "flashckpt.v1.Agent"):
            assert health.Check(Request(service=service), wait_for_ready=True).status == Reply.SERVING
        with pytest.raises(grpc.RpcError) as refused:
            health.Check(Request(service="other"))
        assert refused.value.code() is grpc.StatusCode.NOT_FOUND
        assert next(health.Watch(Request(service="other"))).status == Reply.SERVICE_UNKNOWN

        changes = health.Watch(Request())
        assert next(changes).status == Reply.SERVING
        node.hold_disk()
        handle = ckpt.save_checkpoint(1, stamped(1))
        agent.terminate()
        assert next(changes).status == health.Check(Request()).status == Reply.NOT_SERVING
        node.release_disk()
        handle.wait()
    os.close(fd)
