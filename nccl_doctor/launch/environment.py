"""The job's environment. A value that the user set always wins."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ..capture import nccl_logs, procs
from ..probe.layout import DEFAULTS_VARIABLE, LOCAL_VARIABLE
from ..runfiles import RunDir

SYSTEM_CONF = "/etc/nccl.conf"
_PER_CALL = re.compile(r"\^|\b(ALL|COLL|CALL|TUNING|PROXY)\b", re.IGNORECASE)


def as_given(environment: Mapping[str, str]) -> dict[str, str]:
    """In the C locale, Python sets LC_CTYPE for itself and its children."""
    found, first = dict(environment), procs.environment(os.getpid())
    if (first or found.keys() == {"LC_CTYPE"}) and found.get("LC_CTYPE") != first.get("LC_CTYPE"):
        del found["LC_CTYPE"]
        found.update({name: first[name] for name in first.keys() & {"LC_CTYPE"}})
    return found


def job_environment(given: Mapping[str, str], run: RunDir, logs: Path) -> dict[str, str]:
    """`logs` is a folder in the node-local directory."""
    environment = dict(given)

    def default(value: str, *names: str) -> None:
        """Torch has renamed some variables. Whichever name the user set speaks for all of them."""
        chosen = next((given[name] for name in names if name in given), value)
        for name in names:
            environment.setdefault(name, chosen)

    default("INFO", "TORCH_DISTRIBUTED_DEBUG")
    default("2000", "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
    default("1", "TORCH_NCCL_DUMP_ON_TIMEOUT")
    if not {"TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"} & given.keys():
        default(str(run.dumps / "rank_"), "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
    configured = {**_nccl_conf(given), **given}
    if "NCCL_DEBUG" not in configured:
        # INFO would wake a dormant choice of subsystems that logs every call.
        environment["NCCL_DEBUG"] = "WARN" if _PER_CALL.search(configured.get("NCCL_DEBUG_SUBSYS", "")) else "INFO"
        if "NCCL_DEBUG_FILE" not in configured:
            environment["NCCL_DEBUG_FILE"] = os.path.join(str(logs).replace("%", "%%"), nccl_logs.PATTERN)
    environment[DEFAULTS_VARIABLE] = ",".join(sorted(environment.keys() - given.keys()))
    environment[LOCAL_VARIABLE] = str(logs.parent)
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(run.probe), given.get("PYTHONPATH")]))
    return environment


def _nccl_conf(given: Mapping[str, str]) -> dict[str, str]:
    """Variables in NCCL's configuration files, which the environment would override."""
    found: dict[str, str] = {}
    for path in (SYSTEM_CONF, given.get("NCCL_CONF_FILE") or os.path.join(given.get("HOME", "/"), ".nccl.conf")):
        with suppress(OSError):
            found.update(re.findall(r"^(\w+)=(.*)", Path(path).read_text(errors="replace"), re.MULTILINE))
    return found
