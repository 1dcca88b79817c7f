"""Reads and checks the link's two environment variables."""

import importlib.util
import ipaddress
import re
from collections.abc import MutableMapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec import Struct

from ...errors import DoctorError
from .. import cluster

ADDRESS_VARIABLE = "NCCL_DOCTOR_LINK"
SECRET_VARIABLE = "NCCL_DOCTOR_SECRET"
MIN_SECRET = 16
_ADDRESS = re.compile(r"(?:\[([0-9a-fA-F:.]+)\]|(\w[\w-]{0,62}(?:\.[\w-]{1,63})*\.?)):(\d{1,5})", re.ASCII)
_MAKE_ONE = "`openssl rand -hex 32` makes one"


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Settings(Struct, frozen=True):
    address: Address
    secret: bytes
    node_rank: int | None = None
    """The number of this node in the job, if anything says so."""

    @property
    def may_listen(self) -> bool:
        """Where nodes are not numbered, the one that has the address listens."""
        return not self.node_rank

    def __repr__(self) -> str:
        return f"Settings({self.address}, node_rank={self.node_rank})"


def take(environment: MutableMapping[str, str], command: Sequence[str] = ()) -> Settings | None:
    """Returns None if the link is not asked for, and raises DoctorError if it cannot work.

    In any case the secret is removed from `environment`, so that no child process inherits it.
    """
    secret, text = environment.pop(SECRET_VARIABLE, "").strip(), environment.get(ADDRESS_VARIABLE, "").strip()
    if not secret and not text:
        return None
    if not text:
        raise DoctorError(f"{SECRET_VARIABLE} is set, but {ADDRESS_VARIABLE} is not. Set it to rank 0's HOST:PORT.")
    if not secret:
        raise DoctorError(f"{ADDRESS_VARIABLE} is set, but {SECRET_VARIABLE} is not. {_MAKE_ONE}, for all nodes.")
    if len(secret) < MIN_SECRET:
        raise DoctorError(f"{SECRET_VARIABLE} is too short: it needs at least {MIN_SECRET} characters. {_MAKE_ONE}.")
    address = _parse(text)
    if address.port in cluster.rendezvous_ports(command, environment):
        raise DoctorError(f"the job's own rendezvous may need port {address.port}. Give {ADDRESS_VARIABLE} another.")
    if importlib.util.find_spec("zmq") is None:
        raise DoctorError(f"{ADDRESS_VARIABLE} needs pyzmq, which is not installed: pip install 'nccl-doctor[link]'.")
    return Settings(address, secret.encode(errors="surrogateescape"), cluster.node_rank(command, environment))


def _parse(text: str) -> Address:
    """The value is never quoted in an error: it may be the secret, set in the wrong variable."""
    found = _ADDRESS.fullmatch(text)
    if found is None:
        raise DoctorError(f"{ADDRESS_VARIABLE} is not of the form HOST:PORT, as in train-0.train:29600 or [::1]:29600.")
    address = Address(found[1] or found[2], int(found[3]))
    if not 0 < address.port < 65536:
        raise DoctorError(f"the port in {ADDRESS_VARIABLE} must be from 1 to 65535, not {address.port}.")
    with suppress(ValueError):
        if ipaddress.ip_address(address.host).is_unspecified:
            raise DoctorError(f"{ADDRESS_VARIABLE} must name rank 0's node, and {address.host} names no host.")
    return address
