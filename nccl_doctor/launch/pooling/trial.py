"""For `nccl-doctor check`: tries the link's address the way that `run` would use it from this node."""

from contextlib import closing

import zmq

from ...errors import DoctorError
from . import sockets
from .connection import Broken, Connection
from .link_process import loopback_warning
from .listener import CannotListen, listen
from .messages import Update
from .settings import Address, Settings


def try_link(settings: Settings) -> tuple[bool | None, str]:
    """Whether the link will work, and a sentence that says why. The answer is None if this node cannot tell yet."""
    keys = sockets.Keys.of(settings.secret)
    try:
        addresses = sockets.resolve(settings.address)
    except DoctorError as error:
        return None, f"{_sentence(error)} `run` keeps trying, since a pod's name appears only once it has started."
    with sockets.Context() as context:
        obstacle = None
        try:
            if settings.may_listen:
                listen(context, addresses, keys).close()
                warning = loopback_warning(settings.address, addresses)
                return (None, warning) if warning else (True, f"This node can listen at {addresses[0]}.")
        except CannotListen as error:
            obstacle = None if error.is_elsewhere and settings.node_rank is None else error
        try:
            _greet(context, addresses[0], keys)
        except Broken as error:
            if obstacle or error.is_refused:
                return False, _sentence(obstacle or error)
            return None, f"{_sentence(error)} Check again while `nccl-doctor run` runs there."
    return True, f"The launcher at {settings.address} answers, and has the same secret."


def _greet(context: sockets.Context, address: Address, keys: sockets.Keys) -> None:
    with closing(Connection(context, address, keys)) as connection:
        connection.send(Update("check"))
        while connection.receive() is None:
            zmq.select(list(connection.sockets), [], [], 0.1)


def _sentence(error: DoctorError) -> str:
    return f"{str(error)[0].upper()}{str(error)[1:]}."
