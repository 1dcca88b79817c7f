"""What link processes send each other, as MessagePack. Each file has its own field, so no peer can name a path."""

from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct

from ...rundir.schema import FORMAT, Heartbeat, Request

MAX_MESSAGE = 32 << 20
MAX_FILE = 14 << 20
"""The limit for a snapshot or a verdict. One message may hold two of them."""
MAX_WARNINGS = 1 << 20

Name = Annotated[str, Meta(pattern=r"\A\w[\w.+-]{0,99}\Z")]
File = Annotated[bytes, Meta(max_length=MAX_FILE)]
T = TypeVar("T")


class Evidence(Struct, frozen=True):
    """A node's larger files. An empty value stands for a file that does not exist."""

    snapshot: File | None = None
    """None if it has not changed."""
    deaths: File = b""
    warnings: Annotated[bytes, Meta(max_length=MAX_WARNINGS)] = b""


class NodeUpdate(Struct, frozen=True):
    name: Name
    """The name of the node's directory on the sender's side."""
    heartbeat: Heartbeat
    evidence: Evidence | None = None


class Update(Struct, frozen=True):
    """From a dialer, which sends no other until this one is acknowledged."""

    run: Name
    job: Annotated[str, Meta(max_length=200)] = ""
    node: NodeUpdate | None = None
    format: int = FORMAT


class Result(Struct, frozen=True):
    """The leader's outcome.json and verdict.json. An empty value stands for a file that does not exist."""

    outcome: File = b""
    verdict: File = b""


class Reply(Struct, frozen=True):
    """From the listener: in answer to each Update, and whenever the leader's request changes."""

    request: Request
    result: Result | None = None
    """None if it has not changed."""
    acknowledges: bool = False
    refusal: Annotated[str, Meta(max_length=1000)] = ""


def encode(message: Update | Reply) -> bytes:
    return msgspec.msgpack.encode(message)


def decode(data: bytes, kind: type[T]) -> T | None:
    try:
        return msgspec.msgpack.decode(data, type=kind)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None


def parse(data: bytes, kind: type[T]) -> T | None:
    """Decodes the content of a JSON file, or returns None if it is not a `kind`."""
    try:
        return msgspec.json.decode(data, type=kind)
    except (ValueError, msgspec.DecodeError, RecursionError):
        return None
