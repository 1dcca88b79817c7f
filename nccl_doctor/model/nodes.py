"""What is known of a job's nodes, and of the paths between them."""

from msgspec import Struct


class SilentNode(Struct, frozen=True):
    """Its agent has stopped answering while these ranks were running."""

    host: str
    ranks: tuple[int, ...]
    at_least: float
    """Seconds since it stopped."""
    at_most: float
    is_running: bool = False
    """It is known to be up, so its agent or its file system hangs."""


class Link(Struct, frozen=True):
    """Bytes that ranks on `host` sent to `peer` stay unacknowledged."""

    host: str
    peer: str
    """A host or, where none is known to have it, an address."""
    is_known: bool


class Gathering(Struct, frozen=True):
    """A torchrun that waits for its other nodes, and has started no rank."""

    host: str
    address: str
    nodes: int
    waited: float
    node: int | None = None
    """Its --node-rank, where that counts."""
