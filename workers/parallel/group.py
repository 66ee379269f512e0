"""The ranks of one engine: their collectives, and a link from rank 0 to each of the others.

The links carry each step's arrays. They also show at once that a rank is gone, where NCCL would wait for it for ever.
Every port is the system's choice, on the address given.
"""

import hmac
import os
import secrets
import selectors
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any

import psutil
import torch
from msgspec import Struct
from torch import Tensor
from torch._C._distributed_c10d import Store, TCPStore

from engine_core.errors import StartupError
from workers.batch import Batch

_JOIN_SECONDS = 300
_KEY_SECONDS = 5
_SILENCE_SECONDS = 10
"""After which a link to a machine that no longer answers is broken."""
_COLLECTIVE_TIMEOUT = timedelta(minutes=60)
"""One rank may wait in a collective while another downloads the weights."""


class RankLostError(RuntimeError):
    """The engine cannot go on, and all its ranks must be replaced."""


class Invitation(Struct, frozen=True):
    """What a rank needs to join a leader. `key` is a secret."""

    host: str
    link_port: int
    store_port: int
    key: bytes


class Group:
    _backend: Any

    def __init__(self, host: str, rank: int, size: int, store: Store) -> None:
        self.rank, self.size = rank, size
        self._host, self._store = host, store

    def connect(self, device: torch.device) -> None:
        """Wait for all the ranks."""
        self._device = device
        backends: Any = torch.distributed
        if device.type == "cuda":
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={_interface_with(self._host)}")
            os.environ.setdefault("NCCL_RAS_ENABLE", "0")  # It would listen on a fixed port.
            options = backends.ProcessGroupNCCL.Options()
            kind = backends.ProcessGroupNCCL
        else:
            options = backends.ProcessGroupGloo._Options()
            options._devices = [backends.ProcessGroupGloo.create_device(hostname=self._host)]
            kind = backends.ProcessGroupGloo
        options._timeout = _COLLECTIVE_TIMEOUT
        self._backend = kind(self._store, self.rank, self.size, options)
        self.least(0)  # NCCL connects, and takes its memory, at the first collective.

    def sum(self, values: Tensor) -> None:
        self._backend.allreduce([values]).wait()

    def broadcast(self, values: Tensor) -> None:
        """From rank 0."""
        self._backend.broadcast(values, 0).wait()

    def least(self, number: int) -> int:
        numbers = torch.zeros(self.size, dtype=torch.int64, device=self._device)
        numbers[self.rank] = number
        self.sum(numbers)
        return int(numbers.min())


class Leader(Group):
    """Rank 0. When another is lost, a thread calls `on_lost` with the reason, and every later step raises.

    On GPUs the step in flight never ends, so `on_lost` should end the process.
    """

    def __init__(self, host: str, size: int, on_lost: Callable[[str], None]) -> None:
        self._on_lost = on_lost
        self._listener = _listen(host)
        self._links: list[socket.socket] = []
        self._ending: str | None = None
        # Left to itself, the store would listen on every address.
        store_socket = _listen(host)
        port = store_socket.getsockname()[1]
        store = TCPStore(
            host, port, size, True, _COLLECTIVE_TIMEOUT, wait_for_workers=False, master_listen_fd=store_socket.detach()
        )
        super().__init__(host, 0, size, store)
        self.invitation = Invitation(host, self._listener.getsockname()[1], port, secrets.token_bytes(32))

    def connect(self, device: torch.device) -> None:
        deadline = time.monotonic() + _JOIN_SECONDS
        with self._listener:
            while len(self._links) < self.size - 1:
                self._listener.settimeout(max(deadline - time.monotonic(), 1e-3))
                try:
                    self._admit(self._listener.accept()[0])
                except TimeoutError as error:
                    joined = f"{1 + len(self._links)} of {self.size} tensor-parallel ranks"
                    raise StartupError(f"Only {joined} started within {_JOIN_SECONDS} s.") from error
        selector = selectors.DefaultSelector()
        for link in self._links:
            selector.register(link, selectors.EVENT_READ, link.getpeername()[0])
        threading.Thread(target=self._watch, args=(selector,), name="ranks", daemon=True).start()
        super().connect(device)

    def send(self, batch: Batch) -> None:
        if self._ending:
            raise RankLostError(self._ending)
        data = batch.dump()
        try:
            for link in self._links:
                link.sendall(len(data).to_bytes(8) + data)
        except OSError as error:
            raise RankLostError(f"A tensor-parallel rank was lost: {error}") from error

    def close(self) -> None:
        """The other ranks leave."""
        self._ending = self._ending or "The tensor-parallel group is closed."
        self._listener.close()
        for link in self._links:
            with link, suppress(OSError):
                link.shutdown(socket.SHUT_RDWR)

    def _admit(self, link: socket.socket) -> None:
        link.settimeout(_KEY_SECONDS)
        with suppress(OSError), link.makefile("rb") as reader:
            if hmac.compare_digest(reader.read(len(self.invitation.key)), self.invitation.key):
                self._links.append(_tuned(link))
                return
        link.close()

    def _watch(self, selector: selectors.BaseSelector) -> None:
        with selector:
            # The others never write, so a link that can be read has ended.
            while not self._ending and not (ended := selector.select(1)):
                pass
        if not self._ending:
            self._ending = f"The tensor-parallel rank on {ended[0][0].data} was lost."
            self._on_lost(self._ending)


class Follower(Group):
    def __init__(self, invitation: Invitation, host: str, rank: int, size: int) -> None:
        with _tuned(socket.create_connection((invitation.host, invitation.link_port), _JOIN_SECONDS)) as link:
            link.sendall(invitation.key)
            self._reader = link.makefile("rb")  # It keeps the link open.
        store = TCPStore(invitation.host, invitation.store_port, size, False, _COLLECTIVE_TIMEOUT)
        super().__init__(host, rank, size, store)

    def receive(self, batch: Batch) -> bool:
        """Wait for the next step. False means that the leader has left."""
        with suppress(OSError):
            size = int.from_bytes(self._reader.read(8))
            if size and len(data := self._reader.read(size)) == size:
                batch.load(data)
                return True
        return False

    def close(self) -> None:
        self._reader.close()


def _listen(host: str) -> socket.socket:
    return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


def _tuned(link: socket.socket) -> socket.socket:
    link.settimeout(None)
    link.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option in socket.TCP_NODELAY, socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL:
        link.setsockopt(socket.IPPROTO_TCP, option, 1)
    link.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _SILENCE_SECONDS * 1000)
    return link


def _interface_with(host: str) -> str:
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == host for each in addresses):
            return str(name)
    raise StartupError(f"No network interface has the address {host}.")
