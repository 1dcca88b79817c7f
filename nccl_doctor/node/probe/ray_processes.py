"""Records a process's part in a Ray job: whether it is the driver or an actor, and which actors it has called."""

from __future__ import annotations

import sys
from typing import Any

from . import ranks, ray_env, ray_methods
from . import recorder as probe
from .guard import Arguments, around, safely, step_aside, wrap

MAX_CALLED = 20_000
_TRAIN_BARRIER = "broadcast_from_rank_zero"  # The actor's method behind ray.train.report and ray.train.collective.

_called: set[object] = set()
_is_actor = False


def install(module: Any) -> None:
    """Runs as each of these modules is imported."""
    if module.__name__ == "ray._private.worker":
        around(module, "connect", _connect)
        around(module, "disconnect", _disconnect)
    elif module.__name__ == "ray._private.function_manager":
        around(module.FunctionActorManager, "load_actor_class", _load_actor_class)
        wrap(module.FunctionActorManager, "_make_actor_method_executor", ray_methods.make_executor)
    elif module.__name__ == "ray.actor":
        wrap(module.ActorHandle, "_actor_method_call", _method_call)
    else:
        wrap(module.ThreadRunner, "run", ray_methods.run_training)


def _note(**facts: object) -> None:
    """Starts the record if need be. A driver or an actor matters to a verdict even if it never imports torch."""
    recorder = probe.start()
    ranks.prepare()
    recorder.journal.write("ray", **facts)


def _connect(arguments: Arguments) -> None:
    node = arguments["node"]
    if arguments["mode"] == sys.modules["ray._private.worker"].SCRIPT_MODE:
        ray_env.joins_running_cluster = not node.head
        _note(role="driver", has_left=False)
    else:  # Most workers never use torch.distributed, so this is written only once something else is.
        probe.note_later("ray", role="worker", logs=safely(node.get_logs_dir_path) or "")


def _disconnect(_: Arguments) -> None:
    worker = sys.modules["ray._private.worker"]
    if worker.global_worker.connected and worker.global_worker.mode == worker.SCRIPT_MODE:
        _note(has_left=True)


def _load_actor_class(arguments: Arguments) -> None:
    """An actor loads its own class first. Any process also loads the class of each handle that it is given."""
    global _is_actor
    if not _is_actor and not sys.modules["ray._private.worker"].global_worker.actor_id.is_nil():
        _is_actor = True
        _note(role="actor", kind=arguments["actor_creation_function_descriptor"].class_name.rpartition(".")[2])


def _method_call(original: Any) -> Any:
    def method_call(handle: Any, *args: Any, **kwargs: Any) -> Any:
        safely(_note_call, handle, args[0] if args else kwargs.get("method_name"))
        try:
            return original(handle, *args, **kwargs)
        except BaseException as error:
            step_aside(error)
            raise

    return method_call


def _note_call(handle: Any, method: str) -> None:
    recorder = probe.active
    if method == _TRAIN_BARRIER and recorder is not None and recorder.ring is not None:
        recorder.ring.mark(recorder.threads.own.id)  # This is progress, and the wait in it is timed from here.
    actor = handle._ray_actor_id
    if actor not in _called and len(_called) < MAX_CALLED:
        _called.add(actor)
        _note(called=actor.hex())
