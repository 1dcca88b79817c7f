"""What is known of each framework, as one table a module. The analysis asks here, and names no framework itself."""

import re
from collections.abc import Iterable
from functools import lru_cache

from ..model import Frame, Group, Origin
from . import accelerate, deepspeed, jax, lightning, megatron, torch_parts, torchmetrics, torchtitan, transformers, trl
from .table import Flag, Framework, Phase, Terms

__all__ = [
    "FLAGS", "GENERATED", "Flag", "Framework", "Phase", "Terms", "of_world", "origin", "owner", "owners", "phases",
    "role",
]  # fmt: skip

GENERATED = r"/torchinductor_|/c[a-z2-7]{51}\.py$"  # Inductor's files, wherever its cache is.
# Those that drive others come first.
FRAMEWORKS = (
    lightning.LIGHTNING, trl.TRL, transformers.TRANSFORMERS, torchtitan.TORCHTITAN, accelerate.ACCELERATE,
    deepspeed.DEEPSPEED, megatron.MEGATRON, torchmetrics.TORCHMETRICS, jax.JAX, *torch_parts.PARTS,
)  # fmt: skip
FLAGS = {flag.name: flag for framework in FRAMEWORKS for flag in framework.flags}


@lru_cache(maxsize=4096)
def owner(file: str) -> Framework | None:
    return next((framework for framework in FRAMEWORKS if re.search(framework.files, file)), None)


def of_world(name: str) -> Framework | None:
    """The framework that a process's world belongs to, unless that is torch."""
    return next((framework for framework in FRAMEWORKS if framework.name.lower() == name), None)


def origin(file: str, otherwise: Origin) -> Origin:
    """A framework is no code of the user's, even where it runs from a checkout."""
    framework = owner(file) if otherwise == "user" else None
    return "library" if framework is not None and re.search(framework.checkout, file) else otherwise


def _owned(frames: Iterable[Frame]) -> list[tuple[Frame, Framework, bool]]:
    """Each framework's frame, innermost first, and whether a framework that `drives` that one has called it."""
    found = []
    driven: set[str] = set()
    for frame in reversed(tuple(frames)):
        framework = owner(frame.file)
        if frame.origin == "user" and origin(frame.file, "user") == "user":
            driven = set()
        elif framework is not None:
            found.append((frame, framework, framework.name in driven))
            driven.update(framework.drives)
    return found[::-1]


def owners(frames: Iterable[Frame]) -> set[Framework]:
    """The frameworks that these frames are inside."""
    return {framework for _, framework, is_driven in _owned(frames) if not is_driven}


@lru_cache(maxsize=4096)
def _phase(file: str, function: str, line: str) -> tuple[int, int] | None:
    """The places of the framework and of its phase in their tables."""
    framework = owner(file)
    for at, phase in enumerate(framework.phases if framework else ()):
        if re.fullmatch(phase.function, function) and re.search(phase.file, file) and re.search(phase.line, line):
            return FRAMEWORKS.index(framework), at
    return None


def phases(frames: Iterable[Frame]) -> list[tuple[Framework, Phase]]:
    """The phase of each framework that these frames are inside, outermost framework first."""
    return list(_phases(tuple(frames)))


@lru_cache(maxsize=4096)
def _phases(frames: tuple[Frame, ...]) -> tuple[tuple[Framework, Phase], ...]:
    chosen: dict[int, int] = {}
    for frame, framework, is_driven in _owned(frames):
        if (found := _phase(frame.file, frame.function, frame.source)) is None:
            continue
        which, at = found
        is_better = which not in chosen or (at < chosen[which] and not framework.nested)
        if is_better and (not is_driven or framework.phases[at].slow):
            chosen[which] = at
    return tuple((FRAMEWORKS[which], FRAMEWORKS[which].phases[at]) for which, at in sorted(chosen.items()))


def role(group: Group) -> str:
    """`tensor`, `pipeline`, `data` and so on, where a framework or a mesh says so."""
    if group.desc:
        return _by_description(group.desc)
    for frame in group.path:
        if (framework := owner(frame.file)) is not None:
            text = f"{frame.function} {frame.loop} {frame.source}"
            if found := next((role for pattern, role in framework.made if re.search(pattern, text)), ""):
                return found
    return ""


@lru_cache(maxsize=256)
def _by_description(desc: str) -> str:
    rules = (rule for framework in FRAMEWORKS for rule in framework.named)
    return next((role for pattern, role in rules if re.fullmatch(pattern, desc)), "")
