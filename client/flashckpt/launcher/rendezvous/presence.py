"""Lets launchers see at once that another has died: each holds an idle connection to it."""

import secrets
import socket
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from flashckpt.launcher.task import Task

_CONNECT_SECONDS = 5.0


class Presence:
    """This launcher's port, which is open for as long as the process lives, and its watch on others'."""

    def __init__(self, address: str, on_death: Callable[[], None]) -> None:
        is_dual = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if is_dual else socket.AF_INET
        self._listener = socket.create_server(("", 0), family=family, dualstack_ipv6=is_dual)
        self._token = secrets.token_hex(8)
        self.name = f"{address} {self._listener.getsockname()[1]} {self._token}"
        self.dead: set[str] = set()
        self._watched: set[str] = set()
        self._on_death = on_death
        Task(self._serve)

    def watch(self, node: str) -> None:
        if node not in self._watched:
            self._watched.add(node)
            Task(partial(self._watch, node))

    def _serve(self) -> None:
        while True:
            with suppress(ConnectionError):
                Task(partial(self._hold, self._listener.accept()[0]))

    def _hold(self, connection: socket.socket) -> None:
        with connection:
            connection.sendall(self._token.encode())
            connection.recv(1)

    def _watch(self, node: str) -> None:
        """A node is dead if it has answered once and now refuses. A firewall may cut an idle connection.

        One that never answered may have an address that we cannot reach, so it is left to the keep-alives.
        """
        address, port, token = node.split(" ")
        has_answered = False
        with suppress(ConnectionError):
            while True:
                with socket.create_connection((address, int(port)), _CONNECT_SECONDS) as connection:
                    if connection.recv(len(token), socket.MSG_WAITALL) != token.encode():
                        break
                    has_answered = True
                    connection.settimeout(None)
                    with suppress(OSError):
                        connection.recv(1)
        if has_answered:
            self.dead.add(node)
            self._on_death()
