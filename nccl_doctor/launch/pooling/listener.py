"""The link on rank 0's node: takes the dialers' updates, and tells them what the leader asks for."""

import errno
import time
from collections.abc import Callable

import zmq

from ...errors import DoctorError
from ...rundir.schema import Request
from . import messages
from .collector import Collector
from .messages import Reply, Result, Update
from .settings import ADDRESS_VARIABLE, Address
from .sockets import Context, Keys, Server

TICK = 0.05
_NO_REQUEST = Request(0, "glance")


class CannotListen(DoctorError):
    def __init__(self, address: Address, error: OSError) -> None:
        self.is_elsewhere = error.errno in (errno.EADDRNOTAVAIL, errno.ENODEV)
        reason = f"this node cannot listen at {address} ({error.strerror})"
        if error.errno == errno.EADDRINUSE:
            reason = f"port {address.port} is in use by another program or job. Give {ADDRESS_VARIABLE} a free one"
        elif self.is_elsewhere:
            reason = (
                f"this is rank 0's node, but {address.host} is not one of its addresses. {ADDRESS_VARIABLE} must name "
                "the node itself, on Kubernetes through a headless Service"
            )
        super().__init__(reason)


def listen(context: Context, addresses: list[Address], keys: Keys) -> Server:
    """Opens the port at the first of the addresses that is this node's own."""
    for address in addresses:
        try:
            return Server(context, address, keys)
        except OSError as error:
            problem = CannotListen(address, error)
            if not problem.is_elsewhere:
                break
    raise problem


class Listener:
    def __init__(self, server: Server, collector: Collector) -> None:
        self._socket = server.socket
        self._collector = collector
        self._peers: dict[bytes, Result | None] = {}
        """For each connection, the result that it was sent last."""

    def serve(self, should_stop: Callable[[], bool]) -> None:
        is_last = False
        while not is_last:
            is_last = should_stop()
            if self._collector.refresh():
                for peer in list(self._peers):
                    self._tell(peer)
            until = time.monotonic() + (0 if is_last else TICK)
            while (left := until - time.monotonic()) > 0 and self._socket.poll(int(left * 1000) + 1):
                self._receive()

    def _receive(self) -> None:
        peer, data, *_ = self._socket.recv_multipart()
        try:
            if (update := messages.decode(data, Update)) is None:
                raise DoctorError("it cannot read this node's message. Install the same nccl-doctor on all nodes")
            self._collector.accept(update)
        except DoctorError as error:
            self._peers.pop(peer, None)
            self._send(peer, Reply(_NO_REQUEST, refusal=str(error)))
        else:
            self._peers.setdefault(peer, None)
            self._tell(peer, acknowledges=True)

    def _tell(self, peer: bytes, acknowledges: bool = False) -> None:
        result = self._collector.result
        if self._send(
            peer, Reply(self._collector.request, None if self._peers[peer] is result else result, acknowledges)
        ):
            self._peers[peer] = result
        else:  # A dialer that is still there will write again, and then be told everything.
            del self._peers[peer]

    def _send(self, peer: bytes, reply: Reply) -> bool:
        try:
            self._socket.send_multipart([peer, messages.encode(reply)], zmq.DONTWAIT)
        except zmq.ZMQError:
            return False
        return True
