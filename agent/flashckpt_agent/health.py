"""The standard gRPC health service, `grpc.health.v1.Health`, on the agent's socket.

Its request is one string and its reply one enum, each in field 1. protobuf's wrapper types are the same
on the wire, and unlike grpcio-health-checking they run on every protobuf release that we admit.
"""

import threading
from collections.abc import Iterator

import grpc
from google.protobuf.wrappers_pb2 import Int32Value, StringValue

_SERVING, _NOT_SERVING, _SERVICE_UNKNOWN = 1, 2, 3
_SERVICES = ("", "flashckpt.v1.Agent")


class Health:
    """Answers health checks: serving, until the agent has been told to stop."""

    def __init__(self, server: grpc.Server) -> None:
        self._stopping = False
        self._changed = threading.Condition()
        codecs = StringValue.FromString, Int32Value.SerializeToString
        methods = {
            "Check": grpc.unary_unary_rpc_method_handler(self._check, *codecs),
            "Watch": grpc.unary_stream_rpc_method_handler(self._watch, *codecs),
        }
        server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler("grpc.health.v1.Health", methods)]
        )

    def stop_serving(self) -> None:
        """Reports that the agent is not serving, because it is writing what it holds and ending."""
        self._stopping = True
        self._wake()

    def _wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _status(self, service: str) -> int:
        return _SERVICE_UNKNOWN if service not in _SERVICES else _NOT_SERVING if self._stopping else _SERVING

    def _check(self, request: StringValue, context: grpc.ServicerContext) -> Int32Value:
        if request.value not in _SERVICES:
            context.abort(grpc.StatusCode.NOT_FOUND, "unknown service")
        return Int32Value(value=self._status(request.value))

    def _watch(self, request: StringValue, context: grpc.ServicerContext) -> Iterator[Int32Value]:
        context.add_callback(self._wake)  # so that a watcher who leaves frees this thread
        while context.is_active():
            yield Int32Value(value=(told := self._status(request.value)))
            with self._changed:
                while context.is_active() and self._status(request.value) == told:
                    self._changed.wait()
