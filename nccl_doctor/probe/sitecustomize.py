"""The probe's way in. Every Python process of the job runs this, so it only waits for torch."""

import os
import sys

_TRIGGER = "torch.distributed.distributed_c10d"
_HERE = os.path.dirname(os.path.abspath(__file__))


def _load(name: str, spec: object) -> None:
    import importlib.util

    sys.modules[name] = module = importlib.util.module_from_spec(spec)  # type: ignore[arg-type]
    spec.loader.exec_module(module)  # type: ignore[attr-defined]


def _install(c10d: object) -> None:
    try:
        import importlib.util

        # Loaded by path, since the job may have rewritten sys.path by now.
        package = "_nccl_doctor_probe"
        path = os.path.join(_HERE, package, "__init__.py")
        _load(package, importlib.util.spec_from_file_location(package, path))
        importlib.import_module(package + ".install").install(c10d)
    except Exception as error:
        sys.stderr.write("nccl-doctor: process " + str(os.getpid()) + " is not watched: " + repr(error) + "\n")


class _Loader:
    """Stands in for the trigger module's loader, for one import."""

    def __init__(self, spec: object) -> None:
        self._spec = spec
        self._loader = spec.loader  # type: ignore[attr-defined]

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: object) -> None:
        self._spec.loader = module.__loader__ = self._loader  # type: ignore[attr-defined]
        self._loader.exec_module(module)
        _install(module)


class _NcclDoctorFinder:
    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name != _TRIGGER:
            return None
        for finder in sys.meta_path:
            if type(finder).__name__ == "_NcclDoctorFinder" or not hasattr(finder, "find_spec"):
                continue
            spec = finder.find_spec(name, path, target)  # type: ignore[arg-type]
            if spec is not None:
                spec.loader = _Loader(spec)  # type: ignore[assignment]
                return spec
        return None


def _run_shadowed() -> None:
    """Run the sitecustomize that this one hides, and let it take this one's name."""
    from importlib.machinery import PathFinder

    # The probe's directory leaves sys.path, which is then as the job would have had it.
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    spec = PathFinder.find_spec("sitecustomize", sys.path)
    if spec is not None and spec.loader is not None:
        _load("sitecustomize", spec)


if __name__ == "sitecustomize":
    if "NCCL_DOCTOR_LOCAL" in os.environ and not any(type(f).__name__ == "_NcclDoctorFinder" for f in sys.meta_path):
        sys.meta_path.insert(0, _NcclDoctorFinder())  # type: ignore[arg-type]
    _run_shadowed()
