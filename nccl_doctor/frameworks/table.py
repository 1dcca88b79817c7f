"""The form of what is known of one framework. Every pattern is a regular expression."""

from typing import NamedTuple


class Phase(NamedTuple):
    function: str
    """Matches the whole of a function's name."""
    text: str
    file: str = ""
    """Is found in its file's path."""
    starting: bool = False
    """It comes before training."""
    gradients: str = ""
    """`send` or `recv`, if a pipeline's stage passes gradients back in it or waits for them."""
    advice: str = ""
    """For when only some ranks are in it."""
    slow: str = ""
    """For when ranks wait in it, or for a rank that is in it, and that may be as it should. It gets more patience."""


class Framework(NamedTuple):
    name: str
    files: str
    """Is found in the paths of its files, also in a checkout that is not installed."""
    phases: tuple[Phase, ...] = ()
    """The first that fits any frame is the phase."""
    named: tuple[tuple[str, str], ...] = ()
    """A group's role, by the whole of the description that torch was given."""
    made: tuple[tuple[str, str], ...] = ()
    """A group's role, by what is found in the function's name, the loop's header and the line that made it."""
    uneven: str = ""
    """How to give every rank the same number of steps."""
    mismatch: str = ""
    """What usually makes its collectives differ between ranks."""
    no_gradients: str = ""
    """Why a stage would never pass gradients back."""
    terms: tuple[tuple[str, str], ...] = ()
    """If it makes a world of its own: what it calls the things that a verdict names in torch's terms."""
