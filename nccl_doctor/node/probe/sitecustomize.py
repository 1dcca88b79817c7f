"""Loads the probe. Python runs this file at start-up, because the launcher puts its directory on PYTHONPATH.

Every Python process of the job runs it, so it does as little as possible until torch, JAX or Ray is imported.
"""

import os
import sys

# When one of these modules is imported, the named module of the probe is installed in it.
_TRIGGERS = {
    "torch.distributed.distributed_c10d": "install",
    "torch.distributed.launcher.api": "rendezvous",
    "jax._src.distributed": "jax_world",
    "ray._private.utils": "ray_env",
    "ray._private.worker": "ray_processes",
    "ray._private.function_manager": "ray_processes",
    "ray.actor": "ray_processes",
    "ray.train.v2._internal.execution.worker_group.thread_runner": "ray_processes",
    "transformers.trainer_callback": "trainer_control",
}
_HERE = os.path.dirname(os.path.abspath(__file__))


def _load(name: str, spec: object) -> None:
    import importlib.util

    sys.modules[name] = module = importlib.util.module_from_spec(spec)  # type: ignore[arg-type]
    spec.loader.exec_module(module)  # type: ignore[attr-defined]


def _install(part: str, module: object) -> None:
    try:
        import importlib.util

        # Load the package by its path, since the job may have changed sys.path by now.
        package = "_nccl_doctor_probe"
        path = os.path.join(_HERE, package, "__init__.py")
        if package not in sys.modules:
            _load(package, importlib.util.spec_from_file_location(package, path))
        importlib.import_module(package + ".probe." + part).install(module)
    except Exception as error:
        sys.stderr.write("nccl-doctor: process " + str(os.getpid()) + " is not watched: " + repr(error) + "\n")


class _Loader:
    """Wraps the loader of a module in `_TRIGGERS`, for one import."""

    def __init__(self, spec: object) -> None:
        self._spec = spec
        self._loader = spec.loader  # type: ignore[attr-defined]

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: object) -> None:
        self._spec.loader = module.__loader__ = self._loader  # type: ignore[attr-defined]
        self._loader.exec_module(module)
        _install(_TRIGGERS[self._spec.name], module)  # type: ignore[attr-defined]


class _NcclDoctorFinder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name not in _TRIGGERS:
            return None
        for finder in sys.meta_path:
            if type(finder).__name__ == "_NcclDoctorFinder" or not hasattr(finder, "find_spec"):
                continue
            spec = finder.find_spec(name, path, target)  # type: ignore[arg-type]
            if spec is not None:
                spec.loader = _Loader(spec)  # type: ignore[assignment]
                return spec
        return None


def _say_reached() -> None:
    """Tells the launcher that the probe has reached the job.

    Importing torch can take minutes on a cluster, and the launcher must not mistake that for a missing probe.
    """
    if "SLURM_STEP_ID" in os.environ or "OMPI_COMM_WORLD_RANK" in os.environ:
        path = os.path.join(_HERE, "reached")
        try:
            if not os.path.exists(path):
                os.mkdir(path, 0o700)
        except OSError:
            pass


def _note_use_of_timer() -> None:
    """Detects whether the job uses faulthandler's only timer, even before it imports torch. See `gil_stacks`."""
    import faulthandler

    original = faulthandler.dump_traceback_later

    def dump_traceback_later(*args: object, **kwargs: object) -> None:
        vars(dump_traceback_later)["is_free"] = False
        original(*args, **kwargs)  # type: ignore[arg-type]

    vars(dump_traceback_later).update(is_free=True, __wrapped__=original)
    faulthandler.dump_traceback_later = dump_traceback_later


def _run_shadowed() -> None:
    """Runs the sitecustomize that this file hides, if there is one, and lets it take this module's name."""
    from importlib.machinery import PathFinder

    # Remove the probe's directory from sys.path, so that the job sees the path it would have had without the probe.
    # `ray_env` explains the other entry.
    sys.path[:] = [it for it in sys.path if os.path.abspath(it) != _HERE and os.path.basename(it) != "$PYTHONPATH"]
    spec = PathFinder.find_spec("sitecustomize", sys.path)
    if spec is not None and spec.loader is not None:
        _load("sitecustomize", spec)


if __name__ == "sitecustomize":
    if not any(type(f).__name__ == "_NcclDoctorFinder" for f in sys.meta_path):
        sys.meta_path.insert(0, _NcclDoctorFinder())  # type: ignore[arg-type]
        _note_use_of_timer()
        _say_reached()
    _run_shadowed()
