"""A real S3 server on loopback, and a relay before it that can hold an upload half way."""

import json
import os
import re
import shutil
import socket
import subprocess
import threading
from contextlib import ExitStack, suppress
from pathlib import Path

from harness import until

# Made up for these tests. By name: the key's id, its secret, and what it may do.
KEYS = {
    "trainer": ("DUMMYTRAINERID", "dummy-trainer-secret", ["Admin", "Read", "Write", "List"]),
    "second": ("DUMMYSECONDID", "dummy-second-secret", ["Admin", "Read", "Write", "List"]),
    "reader": ("DUMMYREADERID", "dummy-reader-secret", ["Read", "List"]),
}
BUCKET = "checkpoints"


def credentials(name):
    key, secret, _ = KEYS.get(name, ("DUMMYUNKNOWNID", "dummy-unknown-secret", None))
    return {"AWS_ACCESS_KEY_ID": key, "AWS_SECRET_ACCESS_KEY": secret}


def settings(port, name="trainer"):
    """All that a client needs, and nothing that could lead it elsewhere."""
    return {
        **credentials(name),
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "no_proxy": "127.0.0.1",
    }


class Server:
    def __init__(self, program, root):
        self.root, self.process = root, None
        identities = [
            {"name": name, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": actions}
            for name, (key, secret, actions) in KEYS.items()
        ]
        (root / "s3.json").write_text(json.dumps({"identities": identities}))
        names = [
            f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
        ]
        ports = dict(zip(names, _free_ports(len(names))))
        self.port = ports["s3.port"]
        self._sockets = [  # it has no option to put these elsewhere
            Path(f"/tmp/seaweedfs-{part}-grpc-{ports[f'{part}.port.grpc']}.sock")
            for part in ("master", "volume", "filer", "s3")
        ]
        self._command = [
            *(program, "-logtostderr", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
            *("-master.telemetry=false", "-master.peers=none", "-master.volumeSizeLimitMB=1024"),
            *("-volume.max=16", "-volume.minFreeSpace=0", "-filer.localSocket=filer.sock"),
            *("-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-s3.localSocket=s3.sock"),
            *(f"-{name}={port}" for name, port in ports.items()),
        ]

    def start(self):
        if self.process and self.process.poll() is None:
            return
        for raft in self.root.glob(
            "m[0-9]*"
        ):  # with an old election to go on from, it would wait for a new one
            shutil.rmtree(raft)
        with (self.root / "log").open("ab") as log:
            self.process = subprocess.Popen(
                self._command, cwd=self.root, env={"HOME": str(self.root)}, stdout=log, stderr=log
            )
        until(self._listens, 120)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
        for path in self._sockets:
            path.unlink(missing_ok=True)

    def _listens(self):
        assert self.process.poll() is None, (self.root / "log").read_text()[-3000:]
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


def _free_ports(count):
    """Below the range from which the kernel gives ports, so that none is taken while the server is down."""
    found = []
    with ExitStack() as held:
        for port in range(20_000 + os.getpid() % 500 * 20, 32_000):
            with suppress(OSError):
                held.enter_context(socket.create_server(("127.0.0.1", port)))
                found.append(port)
            if len(found) == count:
                return found
    raise AssertionError("no free ports")


class Relay:
    def __init__(self, port):
        self.writers = set()  # the ids of the keys that have signed a PUT
        self.parts = []  # the numbers of the parts that have begun
        self.fetched = 0
        self.held = threading.Event()
        self._open = threading.Event()
        self._open.set()
        self._target, self._sockets = port, []
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        threading.Thread(target=self._accept, daemon=True).start()

    def hold(self):
        """The next requests that carry data stop after their first bytes."""
        self.held.clear()
        self._open.clear()

    def release(self):
        self._open.set()

    def close(self):
        self.release()
        for each in (self._listener, *self._sockets):
            _end(each)

    def _accept(self):
        with suppress(OSError):
            while True:
                client, server = self._listener.accept()[0], socket.socket()
                self._sockets += (client, server)
                if server.connect_ex(("127.0.0.1", self._target)):
                    _end(client)
                    continue
                for pair in ((client, server, True), (server, client, False)):
                    pair[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._pump, args=pair, daemon=True).start()

    def _pump(self, source, sink, upward):
        sent, is_data = 0, False
        with suppress(OSError):
            while data := source.recv(1 << 18):
                if not upward:
                    self.fetched += len(data)
                elif request := re.match(rb"(PUT|GET|POST|HEAD|DELETE) (/\S*) HTTP", data):
                    sent, is_data = 0, request[1] == b"PUT" and b".distcp" in request[2]
                    self.parts += map(int, re.findall(rb"partNumber=(\d+)", request[2]))
                    if request[1] == b"PUT":
                        self.writers.update(map(bytes.decode, re.findall(rb"Credential=(\w+)", data[:4096])))
                if is_data and sent > 1 << 16 and not self._open.is_set():
                    self.held.set()
                    self._open.wait()
                sink.sendall(data)
                sent += len(data)
        _end(source)
        _end(sink)


def _end(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    connection.close()  # with unread data this resets it, as a killed server would
