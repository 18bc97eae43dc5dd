"""The agent's gRPC service. `make stubs` regenerates the `*_pb2*` files from `agent.proto`."""
