"""Connects the ranks of a job in a gloo group that lasts for one call.

They find each other through a torch store: that of the job's own process group, or torchrun's, or else one that the
first rank serves until all have come. The new group is not registered with torch, so the job's own stay as they were.
"""

import ipaddress
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any

import torch

from emacli.base.errors import EmacliError
from emacli.base.spelling import option
from emacli.base.text import listing
from emacli.base.threads import in_background
from emacli.engine.launcher import Launch

distributed: Any = torch.distributed  # its stubs lack most of what is used here

TIMEOUT = timedelta(minutes=30)  # for the slowest rank. One that has died is noticed at once
CONNECT_TIMEOUT = timedelta(minutes=1)  # once all have come


class Group:
    """A `ProcessGroupGloo` whose waits can be interrupted."""

    def __init__(self, gloo: Any) -> None:
        self._gloo = gloo
        self._work: Any = None

    def gather(self, data: bytes) -> list[bytes]:
        """Every rank's data, once all have called."""
        sizes = [int.from_bytes(size) for size in self._gather_equal(len(data).to_bytes(8))]
        return [padded[:size] for padded, size in zip(self._gather_equal(data.ljust(max(sizes))), sizes, strict=True)]

    def _gather_equal(self, data: bytes) -> list[bytes]:
        with torch.inference_mode(False):  # gloo's threads cannot write to inference tensors
            sent = torch.frombuffer(bytearray(data), dtype=torch.uint8)
            received = [sent.clone() for _ in range(self._gloo.size())]
        self._work = self._gloo.allgather([received], [sent])
        if not _poll(self._work.is_completed):
            raise TimeoutError
        self._work.wait()  # raises if a connection broke
        return [tensor.numpy().tobytes() for tensor in received]

    def close(self) -> None:
        if self._work and not self._work.is_completed():
            # Gloo cannot cancel a collective, and would wait for it. Any timeout makes it drop all its connections.
            with suppress(RuntimeError):
                peer = 0 if self._gloo.rank() else 1
                self._gloo.recv([torch.empty(1, device="cpu")], peer, 0).wait(timedelta(milliseconds=1))
        del self._gloo, self._work  # disconnects now, even if a traceback keeps this object


def connect(launch: Launch) -> Group:
    """Waits for all ranks."""
    try:
        return _reply(launch) if launch.rank else _invite(launch)
    except (RuntimeError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise EmacliError(
            f"{option('distributed', True)}: the ranks could not meet: {reason}. All must reach the first rank's host "
            "(MASTER_ADDR), where MASTER_PORT must be free"
        ) from None


def _invite(launch: Launch) -> Group:
    """The first rank names the call, collects a reply from each other rank, and tells them where the group forms."""
    store, call = _open_store(launch), secrets.token_hex(8)
    store.set("call", f"{call} {socket.gethostname()}")
    keys = {rank: f"{call}/{rank}" for rank in range(1, launch.size)}
    if not _poll(lambda: store.check(list(keys.values()))):
        absent = listing(rank for rank, key in keys.items() if not store.check([key]))
        raise EmacliError(
            f"{option('distributed', True)}: of {launch.size} ranks, these did not come: {absent}. Run it on every rank"
        )
    tickets, seen_as = zip(*(store.get(key).decode().split() for key in keys.values()), strict=True)
    # On this node its name may resolve to loopback, so go by how another node reaches it, if there is one.
    address, _ = _route(min(reversed(seen_as), key=lambda seen: ipaddress.ip_address(seen).is_loopback))
    # Gloo holds on to its store, so it gets a new one: the job may want MASTER_PORT as soon as any rank returns.
    group_store, port = serve_store(address)
    store.set(f"{call}/group", " ".join([address, str(port), *tickets]))
    return _gloo_group(group_store, launch, address)


def _reply(launch: Launch) -> Group:
    """A store can outlive a call and even a restart, so only an answer with this rank's new ticket counts."""
    ticket, store, has_replied = secrets.token_hex(8), None, False

    def answer() -> list[str] | None:
        nonlocal store, has_replied
        try:
            if store is None and (launch.store is not None or _is_listening(launch)):
                store = _open_store(launch)
            if store is None or not store.check(["call"]):
                return None
            call, name = store.get("call").decode().split()
            if store.check([f"{call}/group"]):
                words = store.get(f"{call}/group").decode().split()
                return words if ticket in words else None
            store.set(f"{call}/{launch.rank}", f"{ticket} {_route(launch.host or name)[1]}")
            has_replied = True
        except RuntimeError:
            if has_replied or launch.store is not None:
                raise ConnectionError("the first rank stopped") from None
            store = None  # it was that of a process group which the first rank was still closing
        return None

    if not (words := _poll(answer)):
        raise TimeoutError("the first rank did not come")
    address, port = words[:2]
    return _gloo_group(distributed.TCPStore(address, int(port), timeout=CONNECT_TIMEOUT), launch, _route(address)[0])


def _gloo_group(store: Any, launch: Launch, address: str) -> Group:
    """Left to itself, gloo would listen where this host's name resolves, which is often loopback."""
    gloo, options = distributed.ProcessGroupGloo, distributed.ProcessGroupGloo._Options()
    interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
    options._devices = [gloo.create_device(interface=interface) if interface else gloo.create_device(hostname=address)]
    options._timeout = TIMEOUT
    try:
        with _stdout_to_stderr() if torch.__version__ < "2.13" else nullcontext():
            connecting = in_background(gloo, store, launch.rank, launch.size, options)
            return Group(connecting.result(CONNECT_TIMEOUT.total_seconds()))
    except (RuntimeError, TimeoutError) as error:
        reason = str(error).partition("\n")[0] or "timed out"
        raise EmacliError(
            f"{option('distributed', True)}: the ranks met, but could not connect: {reason}. Either one stopped, or "
            f"the nodes cannot reach each other on {interface or address}: set GLOO_SOCKET_IFNAME to an interface "
            "where they can"
        ) from None


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """The gloo of some releases, such as torch 2.9, announces its connections on stdout, which would spoil `--json`."""
    stdout = os.dup(1)
    try:
        os.dup2(2, 1)
        yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def serve_store(address: str) -> tuple[Any, int]:
    """A new store and its port. Unless it is given a socket, torch listens on every interface."""
    bound = socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
    port = bound.getsockname()[1]
    # In older releases of torch, the libuv server cannot take a socket.
    return distributed.TCPStore(address, port, is_master=True, master_listen_fd=bound.detach(), use_libuv=False), port


def _open_store(launch: Launch) -> Any:
    store = launch.store
    if store is None:
        serves = launch.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        store = distributed.TCPStore(
            launch.host, launch.port, None, serves, TIMEOUT, wait_for_workers=False, multi_tenant=True
        )
    return distributed.PrefixStore("emacli", store)


def _is_listening(launch: Launch) -> bool:
    try:
        socket.create_connection((launch.host, launch.port), 10).close()
    except (ConnectionError, TimeoutError):
        return False
    return True


def _route(host: str) -> tuple[str, str]:
    """This machine's address on the way to `host`, and that host's. Connecting a UDP socket sends nothing."""
    for family, kind, _, _, target in sorted(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)):  # IPv4 first
        with suppress(OSError), socket.socket(family, kind) as probe:
            probe.connect(target)
            return probe.getsockname()[0], probe.getpeername()[0]
    raise OSError(f"no route to {host}")


def _poll(look: Callable[[], Any]) -> Any:
    """Its first true result, or its last. Ctrl-C and SIGTERM cannot end torch's own waits."""
    deadline, pause = time.monotonic() + TIMEOUT.total_seconds(), 0.0002
    while not (result := look()) and time.monotonic() < deadline:
        time.sleep(pause := min(1.1 * pause, 1))
    return result
