"""Tells the user's source files from everyone else's."""

from __future__ import annotations

from collections.abc import Sequence

USER, LIBRARY, RUNTIME = "user", "library", "runtime"

# Where multiprocessing's children begin. The frames outside it are a forked child's copy of its parent's.
FORKED_AT = "_bootstrap"

_INSTALLED = ("/site-packages/", "/dist-packages/")
_RUNTIME_PARTS = ("-packages/torch/", "/_nccl_doctor_probe/", "/torchinductor_")
_TYPED_IN = ("<string>", "<stdin>")


def origin(file: str, stdlib: str, runtime_dirs: Sequence[str]) -> str:
    """RUNTIME is Python, torch, generated code and the probe. LIBRARY is any other installed package."""
    if file in _TYPED_IN:
        return LIBRARY  # `python -c` may hold the user's program, or only multiprocessing's bootstrap.
    if file.startswith("<") or file.startswith(tuple(runtime_dirs)):
        return RUNTIME
    if any(part in file for part in _RUNTIME_PARTS):
        return RUNTIME
    if any(part in file for part in _INSTALLED):
        return LIBRARY
    return RUNTIME if file.startswith(stdlib) else USER
