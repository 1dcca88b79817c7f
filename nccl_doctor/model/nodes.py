"""What is known of a job's nodes, and of the connections between them."""

from msgspec import Struct


class SilentNode(Struct, frozen=True):
    """A node whose agent stopped answering while these ranks were running on it."""

    host: str
    ranks: tuple[int, ...]
    at_least: float
    """A lower bound on the seconds since the agent stopped. `at_most` is the upper bound.

    It is negative if only the link to the node is known to be lost.
    """
    at_most: float
    is_running: bool = False
    """The node is known to be up, so it is the agent or the file system that hangs."""


class Link(Struct, frozen=True):
    """A stuck TCP connection: bytes that ranks on `host` sent to `peer` stay unacknowledged."""

    host: str
    peer: str
    """A host name, or an address if no known host has that address."""
    is_known: bool
    """`peer` is a known host of the job."""


class Gathering(Struct, frozen=True):
    """A torchrun that waits at the rendezvous for its other nodes, and has started no rank."""

    host: str
    address: str
    nodes: int
    waited: float
    node: int | None = None
    """Its --node-rank, if its kind of rendezvous uses that option."""
