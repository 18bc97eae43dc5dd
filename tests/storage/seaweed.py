"""A real S3 server on loopback, and a relay before it that can hold an upload half way."""

import json
import os
import re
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
    """The S3 server is a process of its own, because the storage behind it takes long to start again."""

    def __init__(self, program, root, volume_mebibytes=1024):
        self.root, self._program, self._processes = root, program, {}
        identities = [
            {"name": name, "credentials": [{"accessKey": key, "secretKey": secret}], "actions": actions}
            for name, (key, secret, actions) in KEYS.items()
        ]
        (root / "s3.json").write_text(json.dumps({"identities": identities}))
        self.port, grpc, *others = _free_ports(8)
        parts = ("master", "volume", "filer")
        self._ports = dict(zip((f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")), others))
        self._storage = [
            *("-dir=.", "-ip=127.0.0.1", "-master.telemetry=false", "-master.peers=none"),
            *(f"-master.volumeSizeLimitMB={volume_mebibytes}", "-volume.max=16", "-volume.minFreeSpace=0"),
            *("-filer", "-filer.localSocket=filer.sock"),
            *(f"-{name}={port}" for name, port in self._ports.items()),
        ]
        self._s3 = [
            f"-filer=127.0.0.1:{self._ports['filer.port']}.{self._ports['filer.port.grpc']}",
            *(f"-port={self.port}", f"-port.grpc={grpc}", "-port.iceberg=0"),
            *("-config=s3.json", "-localSocket=s3.sock"),
        ]

    def start(self):
        self._run("server", self._storage, self._ports["filer.port"], self._ports["volume.port"])
        self._run("s3", self._s3, self.port)

    def kill(self, command="s3"):
        if process := self._processes.pop(command, None):
            process.kill()
            process.wait()

    def close(self):
        self.kill()
        self.kill("server")
        for name, port in self._ports.items():  # it has no option to put these elsewhere
            Path(f"/tmp/seaweedfs-{name.partition('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)

    def _run(self, command, arguments, *ports):
        def listens(port):
            assert self._processes[command].poll() is None, (self.root / "log").read_text()[-3000:]
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        if command not in self._processes:
            with (self.root / "log").open("ab") as log:
                self._processes[command] = subprocess.Popen(
                    [self._program, "-logtostderr", command, "-ip.bind=127.0.0.1", *arguments],
                    cwd=self.root,
                    env={"HOME": str(self.root)},
                    stdout=log,
                    stderr=log,
                )
        for port in ports:
            until(lambda port=port: listens(port), 120)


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
                for each in (client, server):  # now: once a pump runs, it may close them and end this loop
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                if server.connect_ex(("127.0.0.1", self._target)):
                    _end(client)
                    continue
                for pair in ((client, server, True), (server, client, False)):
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
