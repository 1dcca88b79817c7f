"""Gets the probe into Ray's workers, by adding to the `runtime_env`s that this process sends to Ray.

Workers inherit the environment of their node's raylet, and not the driver's. Ray's own hooks are left to the job: there
is only one of each kind, and neither applies to the `runtime_env` of an actor.
"""

from __future__ import annotations

import contextlib
import json
import os
from typing import Any

from . import layout, local_dir
from .guard import safely, step_aside, wrap

# Ray expands this on the worker's node. If the variable is not set there, this spelling stays as it is, whereas
# ${PYTHONPATH} would leave an empty entry, which stands for the working directory.
_CLUSTERS_PATH = "$PYTHONPATH"
_NCCL_LOG = ("NCCL_DEBUG", "NCCL_DEBUG_FILE")

joins_running_cluster = False
"""This process is a driver, and did not start the raylets."""


def install(utils: Any) -> None:
    """Every `runtime_env`, of a job, an actor or a task, passes through this one function."""
    safely(_adopt_settings)
    wrap(utils, "get_runtime_env_info", _get_runtime_env_info)


def _get_runtime_env_info(original: Any) -> Any:
    def get_runtime_env_info(runtime_env: Any, *args: Any, **kwargs: Any) -> Any:
        changed = safely(_with_probe, runtime_env, kwargs.get("is_job_runtime_env", False))
        try:
            return original(changed or runtime_env, *args, **kwargs)
        except BaseException as error:
            step_aside(error)
            raise

    return get_runtime_env_info


def _with_probe(runtime_env: Any, is_of_job: bool) -> Any:
    """A copy with the probe, or None if the workers will inherit it. They then still use Ray's prestarted processes."""
    given = dict(runtime_env.get("env_vars") or {})
    added = {}
    if is_of_job and joins_running_cluster:
        added = {"PYTHONPATH": _CLUSTERS_PATH, layout.RAY_VARIABLE: _settings()}
    variables = {**added, **given}
    probe = local_dir.original_probe()
    if "PYTHONPATH" not in variables:
        return None
    others = [entry for entry in variables["PYTHONPATH"].split(os.pathsep) if entry != probe]
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, [probe, os.pathsep.join(others)]))
    changed = type(runtime_env).deserialize(runtime_env.serialize())
    changed["env_vars"] = variables
    return changed


def _settings() -> str:
    """The variables that the launcher set. They travel in one, so that they override none of the cluster's own."""
    names = (layout.LOCAL_VARIABLE, *os.environ.get(layout.DEFAULTS_VARIABLE, "").split(","))
    return json.dumps({name: os.environ[name] for name in names if name in os.environ})


def _adopt_settings() -> None:
    """Runs in a worker as it imports Ray, and so before torch reads any of them."""
    settings = json.loads(os.environ.pop(layout.RAY_VARIABLE, "{}"))
    if not settings:
        return
    if any(name in os.environ for name in _NCCL_LOG):
        settings = {name: value for name, value in settings.items() if name not in _NCCL_LOG}
    if layout.LOCAL_VARIABLE in settings:
        os.environ[layout.LOCAL_VARIABLE] = settings.pop(layout.LOCAL_VARIABLE)
    defaults = {name: value for name, value in settings.items() if name not in os.environ}
    os.environ.update(defaults, **{layout.DEFAULTS_VARIABLE: ",".join(sorted(defaults))})
    with contextlib.suppress(OSError):
        local_dir.local_directory()  # This points NCCL's log at a directory that exists on this node.
