"""Reads an agent's metrics as Prometheus would."""

import http.client
import socket

from prometheus_client.parser import text_string_to_metric_families


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def exposition(port):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)
    try:
        connection.request("GET", "/metrics")
        return connection.getresponse().read().decode()
    finally:
        connection.close()


def scrape(port):
    """Values by name without `flashckpt_`, or by that and the value of the sample's one label."""
    samples = (s for family in text_string_to_metric_families(exposition(port)) for s in family.samples)
    named = ((s.name.removeprefix("flashckpt_"), [*s.labels.values()], s.value) for s in samples)
    return {(name, *labels) if labels else name: value for name, labels, value in named}
