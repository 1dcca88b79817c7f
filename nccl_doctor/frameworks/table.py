"""The types that describe a framework. Every pattern is a regular expression."""

from typing import NamedTuple


class Phase(NamedTuple):
    function: str
    """Matches the whole of a function's name."""
    text: str
    file: str = ""
    """Matches part of the path of that function's file."""
    line: str = ""
    """Matches part of the text of the line that the function is at."""
    starting: bool = False
    """The phase is part of start-up."""
    gradients: str = ""
    """`send` or `recv`, if a pipeline's stage passes gradients back in it or waits for them."""
    advice: str = ""
    """The fix to show when only some ranks are in this phase."""
    slow: str = ""
    """Set if the phase can be slow by design: the advice to show. A wait for such a phase is reported later."""
    slow_for_waiters: bool = True
    """If False, `slow` applies only to a rank that others wait for. That they are in the phase then excuses nobody."""
    stuck: str = ""
    """The fix to show when others wait for a rank that stays in this phase, if it is not `slow`."""
    unit: str = ""
    """What the phase's loop runs, in the plural, if that is not training steps."""
    uneven: str = ""
    """How to give every rank the same number of those."""


class Flag(NamedTuple):
    """A switch by which a callback steers the framework's loop on its own rank. See `node.probe.trainer_control`."""

    name: str
    text: str
    advice: str
    leads_to: str = ""
    """The text of the phase that the flag starts. Empty if it ends a loop."""


class Terms(NamedTuple):
    """What a report calls the steps and settings of joining a world. The defaults are torch's names."""

    init: str = "init_process_group"
    address: str = "MASTER_ADDR"
    port: str = "MASTER_PORT"
    world_size: str = "WORLD_SIZE"
    rank: str = "RANK"
    shutting_down: str = "called destroy_process_group"
    """The state of a rank that is done with the world, and whose process still runs."""


class Framework(NamedTuple):
    name: str
    files: str
    """Matches part of the path of each of its files, also in a checkout that is not installed."""
    phases: tuple[Phase, ...] = ()
    """A rank is in the first of these phases that matches any frame of its stack."""
    nested: bool = False
    """Its phases call each other in any order, so a rank is in the one that matches its innermost frame instead."""
    drives: tuple[str, ...] = ()
    """Frameworks whose phases and advice mislead where this one, and not the user's code, has called them."""
    checkout: str = ""
    """For file names that users also choose: outside an installed package, a file must match this as well."""
    flags: tuple[Flag, ...] = ()
    named: tuple[tuple[str, str], ...] = ()
    """Pairs of a pattern and a group's role, such as "tensor". The pattern matches the whole of `group_desc`."""
    made: tuple[tuple[str, str], ...] = ()
    """Like `named`, for groups without a description.

    The pattern is searched for in the code that created the group: the function's name, the header of the loop around
    the call, and the call's own line.
    """
    uneven: str = ""
    """How to give every rank the same number of steps."""
    mismatch: str = ""
    """What usually makes its collectives differ between ranks."""
    no_gradients: str = ""
    """Why a stage would never pass gradients back."""
    terms: Terms = Terms()
    """Its own names, if it joins a world without torch.distributed."""
