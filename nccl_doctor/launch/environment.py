"""The job's environment. A value that the user set always wins."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from ..capture import nccl_logs
from ..probe.layout import LOCAL_VARIABLE
from ..runfiles import RunDir


def job_environment(given: Mapping[str, str], run: RunDir, local: Path) -> dict[str, str]:
    environment = dict(given)

    def default(value: str, *names: str) -> None:
        """Torch has renamed some variables. Whichever name the user set speaks for all of them."""
        chosen = next((given[name] for name in names if name in given), value)
        for name in names:
            environment.setdefault(name, chosen)

    environment[LOCAL_VARIABLE] = str(local)
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(run.probe), given.get("PYTHONPATH")]))
    default("INFO", "TORCH_DISTRIBUTED_DEBUG")
    default("2000", "TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
    default("1", "TORCH_NCCL_DUMP_ON_TIMEOUT")
    if not {"TORCH_FR_DUMP_TEMP_FILE", "TORCH_NCCL_DEBUG_INFO_TEMP_FILE"} & given.keys():
        default(str(run.dumps / "rank_"), "TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
    configured = given.keys() | _nccl_conf_names(given)
    if "NCCL_DEBUG" not in configured:
        environment["NCCL_DEBUG"] = "INFO"
        if "NCCL_DEBUG_FILE" not in configured:
            environment["NCCL_DEBUG_FILE"] = os.path.join(str(local).replace("%", "%%"), nccl_logs.PATTERN)
    return environment


def _nccl_conf_names(given: Mapping[str, str]) -> set[str]:
    """Variables in the user's own NCCL configuration file, which the environment would override."""
    path = given.get("NCCL_CONF_FILE") or os.path.join(given.get("HOME", "/"), ".nccl.conf")
    try:
        return set(re.findall(r"^(\w+)=", Path(path).read_text(errors="replace"), re.MULTILINE))
    except OSError:
        return set()
