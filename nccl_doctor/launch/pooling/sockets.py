"""The link's ZeroMQ sockets. CURVE encrypts them, and lets in only peers whose keys come from the same secret."""

import hashlib
import socket
from typing import NamedTuple

import zmq
from zmq.auth.thread import ThreadAuthenticator
from zmq.utils import z85

from ...errors import DoctorError
from .messages import MAX_MESSAGE
from .settings import Address

Socket = zmq.Socket[bytes]
Context = zmq.Context[Socket]

STRETCH_ROUNDS = 100_000
MAX_QUEUED = 8
"""The most messages that wait for, or from, each peer."""
_DOMAIN = "nccl-doctor"


class KeyPair(NamedTuple):
    public: bytes
    private: bytes


class Keys(NamedTuple):
    listener: KeyPair
    dialer: KeyPair

    @classmethod
    def of(cls, secret: bytes) -> "Keys":
        if not zmq.has("curve"):
            raise DoctorError("this pyzmq was built without CURVE, which the link needs. Install its wheel from PyPI.")
        both = hashlib.pbkdf2_hmac("sha512", secret, b"nccl-doctor link", STRETCH_ROUNDS)
        return cls(*(KeyPair(zmq.curve_public(key), key) for key in map(z85.encode, (both[:32], both[32:]))))

    def callback(self, domain: str, key: bytes) -> bool:
        """pyzmq's authenticator asks this whether a peer's public key is allowed."""
        return key == self.dialer.public


def resolve(address: Address) -> list[Address]:
    """The name's IP addresses, in an order that is the same on every node, with IPv4 first."""
    try:
        found = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise DoctorError(f"the name {address.host} does not resolve ({getattr(error, 'strerror', error)})") from error
    hosts = {str(info[4][0]) for info in found} - {"0.0.0.0", "::"}
    if not hosts:
        raise DoctorError(f"the name {address.host} resolves to no host's address")
    return [Address(host, address.port) for host in sorted(hosts, key=lambda host: (":" in host, host))]


class Server:
    """A socket that listens at exactly one IP address. Raises OSError if it cannot."""

    def __init__(self, context: Context, address: Address, keys: Keys) -> None:
        # This comes before the port is opened: without an authenticator, ZeroMQ would accept any client key.
        self._authenticator = ThreadAuthenticator(context)
        self._authenticator.start()
        self._authenticator.configure_curve_callback(_DOMAIN, keys)
        self.socket = _socket(context, zmq.ROUTER, address, keys.listener)
        self.socket.curve_server, self.socket.zap_domain = True, _DOMAIN.encode()
        self.socket.router_mandatory, self.socket.backlog = True, 4096
        try:
            self.socket.bind(f"tcp://{address}")
        except zmq.ZMQError as error:
            self.close()
            raise OSError(error.errno, zmq.strerror(error.errno or 0)) from error

    def close(self, linger: float = 0.0) -> None:
        self.socket.close(int(linger * 1000))
        self._authenticator.stop()


class Client:
    """A socket that connects in the background, and a second one that says when a connection is made or closed."""

    def __init__(self, context: Context, address: Address, keys: Keys) -> None:
        self.socket = _socket(context, zmq.DEALER, address, keys.dialer)
        self.socket.curve_serverkey, self.socket.reconnect_ivl = keys.listener.public, 500
        self.events = self.socket.get_monitor_socket(zmq.EVENT_CONNECTED | zmq.EVENT_DISCONNECTED)
        self.socket.connect(f"tcp://{address}")

    def close(self) -> None:
        self.socket.disable_monitor()
        self.events.close(0)
        self.socket.close(0)


def _socket(context: Context, kind: int, address: Address, keys: KeyPair) -> Socket:
    made = context.socket(kind)
    made.curve_publickey, made.curve_secretkey = keys
    made.ipv6, made.linger = ":" in address.host, 0
    made.maxmsgsize, made.sndhwm, made.rcvhwm = MAX_MESSAGE, MAX_QUEUED, MAX_QUEUED
    made.tcp_keepalive, made.tcp_keepalive_idle = 1, 60
    return made
