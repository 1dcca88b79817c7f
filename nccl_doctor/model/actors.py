"""What is known of a process that is a Ray actor."""

from msgspec import Struct


class Actor(Struct, frozen=True, omit_defaults=True):
    name: str
    """The name that the job gave the actor, or else the name of its class."""
