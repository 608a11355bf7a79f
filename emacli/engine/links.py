"""A connection from each rank to the first, over which they gather small messages.

Only the first rank needs an address that the others can reach. Gloo would have each rank listen on the address of its
own host name, which on many machines is a loopback address.
"""

import pickle
import secrets
import socket
import time
from contextlib import suppress
from typing import Any

from emacli.base.errors import EmacliError
from emacli.base.text import listing

PATIENCE_SECONDS = 1800  # for the slowest rank. One that has died is noticed at once
GREETING_SECONDS = 10
SECRET_BYTES, RANK_BYTES = 32, 4


class Link:
    def __init__(self, connection: socket.socket) -> None:
        connection.settimeout(PATIENCE_SECONDS)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._connection, self._reader = connection, connection.makefile("rb")

    def send(self, data: bytes) -> None:
        self._connection.sendall(data)

    def receive(self) -> Any:
        try:
            return pickle.load(self._reader)
        except (EOFError, pickle.UnpicklingError):
            raise ConnectionError from None

    def close(self) -> None:
        with suppress(OSError):  # a forked child may hold it open too
            self._connection.shutdown(socket.SHUT_RDWR)
        self._reader.close()
        self._connection.close()


class Leader:
    """The first rank's end. It unpickles only from those who know its secret."""

    def __init__(self) -> None:
        both = socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both else socket.AF_INET
        self._server = socket.create_server(("", 0), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both)
        self.port: int = self._server.getsockname()[1]
        self.secret = secrets.token_bytes(SECRET_BYTES)
        self._links: dict[int, Link] = {}

    def admit(self, size: int) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while len(self._links) < size - 1:
            self._server.settimeout(max(deadline - time.monotonic(), 1e-3))
            try:
                connection, _ = self._server.accept()
            except TimeoutError:
                absent = [rank for rank in range(1, size) if rank not in self._links]
                raise EmacliError(
                    f"--distributed: of {size} ranks, these did not come: {listing(absent)}. Run it on every rank"
                ) from None
            rank = self._greeted(connection)
            if rank is None:
                connection.close()
            elif 0 < rank < size and rank not in self._links:
                self._links[rank] = Link(connection)
            else:
                connection.close()
                raise EmacliError(f"--distributed: an extra rank {rank} came to a job of {size}. Check the launcher")
        self._server.close()

    def _greeted(self, connection: socket.socket) -> int | None:
        """The caller's rank, or None for a stranger."""
        connection.settimeout(GREETING_SECONDS)
        with suppress(OSError), connection.makefile("rb") as reader:
            greeting = reader.read(SECRET_BYTES + RANK_BYTES)
            if secrets.compare_digest(greeting[:-RANK_BYTES], self.secret):
                connection.sendall(pickle.dumps(None))
                return int.from_bytes(greeting[-RANK_BYTES:])
        return None

    def gather(self, message: object) -> list[Any]:
        messages = [message, *(self._links[rank].receive() for rank in sorted(self._links))]
        data = pickle.dumps(messages)
        for link in self._links.values():
            link.send(data)
        return messages

    def close(self) -> None:
        self._server.close()
        for link in self._links.values():
            link.close()


class Follower(Link):
    """Any other rank's end."""

    def greet(self, secret: bytes, rank: int) -> None:
        self.send(secret + rank.to_bytes(RANK_BYTES))
        self.receive()

    def gather(self, message: object) -> list[Any]:
        self.send(pickle.dumps(message))
        return list(self.receive())
