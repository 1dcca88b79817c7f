"""One connection to the listener. It ends with a `Broken` that says why, and is then replaced by a new one."""

import time

import zmq
from zmq.utils.monitor import recv_monitor_message

from ...errors import DoctorError
from ...node.rundir_paths import slowdown
from . import messages
from .messages import Reply, Update
from .settings import SECRET_VARIABLE, Address
from .sockets import Client, Context, Keys

CONNECT_WITHIN = 3.0
ANSWER_WITHIN = 10.0
_NO_CONNECTION = "no connection can be made. Rank 0's launcher may not be running, or the network blocks the port"


class Broken(DoctorError):
    def __init__(self, reason: str, is_refused: bool = False) -> None:
        super().__init__(reason)
        self.is_refused = is_refused
        """Something answered, so waiting for a node that is still starting will hardly help."""


class Connection:
    def __init__(self, context: Context, address: Address, keys: Keys) -> None:
        self._client = Client(context, address, keys)
        self._is_connected = False
        self._nodes = 1
        self.sockets = (self._client.socket, self._client.events)
        self.sent_at = time.monotonic()
        self.is_waiting = False
        """An update has been sent, and not yet acknowledged."""
        self.has_answered = False

    def send(self, update: Update) -> None:
        self._client.socket.send(messages.encode(update), zmq.DONTWAIT)
        self.sent_at, self.is_waiting = time.monotonic(), True

    def receive(self) -> Reply | None:
        """The next reply, if one has arrived."""
        is_closed = self._has_closed()  # Checked first, so that the listener's last reply is not missed.
        if self._client.socket.poll(100 if is_closed else 0):
            return self._read()
        if is_closed and self.has_answered:
            raise Broken("the connection was closed")
        if is_closed:
            causes = f"{SECRET_VARIABLE} differs, or that port belongs to another job or program"
            raise Broken(f"the other end did not accept this launcher: {causes}", is_refused=True)
        limit = ANSWER_WITHIN * slowdown(self._nodes) if self._is_connected else CONNECT_WITHIN
        if self.is_waiting and time.monotonic() - self.sent_at > limit:
            raise Broken("it does not answer" if self._is_connected else _NO_CONNECTION)
        return None

    def close(self) -> None:
        self._client.close()

    def _has_closed(self) -> bool:
        """The event of the closing is left in its queue, so that this stays true."""
        if not self._is_connected and self._client.events.poll(0):
            self._is_connected = recv_monitor_message(self._client.events)["event"] == zmq.EVENT_CONNECTED
        return self._is_connected and bool(self._client.events.poll(0))

    def _read(self) -> Reply:
        reply = messages.decode(self._client.socket.recv_multipart()[0], Reply)
        if reply is None:
            raise Broken("its answer cannot be read. Install the same nccl-doctor on all nodes", is_refused=True)
        if reply.refusal:
            raise Broken(f"the launcher there refuses this one: {reply.refusal}", is_refused=True)
        self.has_answered, self._nodes = True, reply.request.nodes
        self.is_waiting &= not reply.acknowledges
        return reply
