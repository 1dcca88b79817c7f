"""Records which methods a Ray actor is running, and on which thread.

A rank's program does not run on the main thread in a threaded or async actor, nor under Ray Train. So the thread that
runs a method is recorded as the main thread, unless another method still holds that role. It is then a side thread.
"""

from __future__ import annotations

import functools
import inspect
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from typing import Any, Optional

from . import all_threads, layout, local_dir
from . import recorder as probe
from .guard import safely, step_aside

End = Callable[[Optional[BaseException]], None]
"""Is called when a method ends, with its exception."""


class Methods:
    """The writer of the `.methods` file."""

    def __init__(self, recorder: probe.Recorder) -> None:
        self.recorder = recorder
        self._words = local_dir.map_file(recorder.stem + layout.METHODS, layout.METHODS_SIZE).cast("Q")
        self._numbers: dict[str, int] = {}
        self._main = recorder.threads.own
        self._running: Counter[probe.ThreadState] = Counter()  # Coroutines share a thread.
        self._words[layout.MAIN_IDENT] = threading.get_ident()

    def begin(self, name: str, takes_over: bool = False) -> probe.ThreadState:
        words, own = self._words, self.recorder.threads.own
        with self.recorder.lock:
            number = self._numbers.get(name) or self._add(name)
            if takes_over or own is self._main or not self._running[self._main]:
                self._make_main(own)
                words[layout.METHOD], words[layout.RAISED] = number, 0
            else:
                own.id, own.is_native = threading.get_ident(), False
            self._running[own] += 1
            words[layout.COUNTS + number] += 1
            words[layout.RUNNING] += 1
        return own

    def end(self, thread: probe.ThreadState, error: BaseException | None) -> None:
        with self.recorder.lock:
            self._words[layout.RUNNING] -= 1
            self._running[thread] -= 1
            if not self._running[thread]:
                del self._running[thread]
            if thread is self._main and isinstance(error, (Exception, SystemExit)):
                self._words[layout.RAISED_AT] = time.monotonic_ns()
                self._words[layout.RAISED] = self.recorder.number_error(error)

    def _add(self, name: str) -> int:
        """Methods beyond the limit share the number 0."""
        if len(self._numbers) + 1 >= layout.METHOD_SLOTS:
            return 0
        self.recorder.journal.write("ray", method=name, number=len(self._numbers) + 1)
        return self._numbers.setdefault(name, len(self._numbers) + 1)

    def _make_main(self, own: probe.ThreadState) -> None:
        self._main.id = self._words[layout.MAIN_IDENT]
        self._main, own.id, own.is_native = own, layout.MAIN_THREAD, False
        self._words[layout.MAIN_IDENT] = all_threads.acting_main = threading.get_ident()
        self._words[layout.MAIN_TASK] = threading.get_native_id()


_methods: Methods | None = None


def _begin(name: str) -> End | None:
    global _methods
    recorder = probe.current
    if recorder is None:
        return None
    if _methods is None or _methods.recorder is not recorder:
        _methods = Methods(recorder)
        safely(_identify, recorder)
    return functools.partial(_methods.end, _methods.begin(name))


def _identify(recorder: probe.Recorder) -> None:
    worker = sys.modules["ray._private.worker"].global_worker
    recorder.journal.write("ray", id=worker.actor_id.hex(), name=worker.actor_name or "")
    recorder.journal.write("ray", is_threaded=_is_threaded(worker.core_worker))


def _is_threaded(core: Any) -> bool:
    return bool(core.current_actor_max_concurrency() > 1 and not core.current_actor_is_asyncio())


def _watched(begin: Callable[[], End | None], function: Any) -> Any:
    def method(*args: Any, **kwargs: Any) -> Any:
        end = safely(begin) or bool
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            safely(end, error)
            step_aside(error)
            raise
        safely(end, None)
        return result

    return method


def _watched_coroutine(begin: Callable[[], End | None], function: Any) -> Any:
    async def method(*args: Any, **kwargs: Any) -> Any:
        end = safely(begin) or bool
        try:
            result = await function(*args, **kwargs)
        except BaseException as error:
            safely(end, error)
            step_aside(error)
            raise
        safely(end, None)
        return result

    return method


def make_executor(original: Any) -> Any:
    """Wraps the function with which Ray makes a callable for each of an actor's methods."""

    def make(*args: Any, **kwargs: Any) -> Any:
        executor = original(*args, **kwargs)
        return safely(_watched_executor, executor) or executor

    return make


def _watched_executor(executor: Any) -> Any:
    method = inspect.unwrap(executor.method)
    if inspect.isgeneratorfunction(method) or inspect.isasyncgenfunction(method):
        watched = _watched(_note_generator, executor)
    elif inspect.iscoroutinefunction(executor.method):
        watched = _watched_coroutine(functools.partial(_begin, executor.name), executor)
    else:
        watched = _watched(functools.partial(_begin, executor.name), executor)
    return functools.update_wrapper(watched, executor)


@functools.cache
def _note_generator() -> None:
    """A generator runs after its method has returned, so an actor that has begun one is never known to be idle."""
    probe.start().journal.write("ray", has_generators=True)


def run_training(original: Any) -> Any:
    """Wraps the method with which Ray Train starts the training function in a thread."""

    def run(runner: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
        return original(runner, safely(_training, target) or target, *args, **kwargs)

    return run


def _training(target: Any) -> Any:
    return functools.update_wrapper(_watched(_begin_training, target), target)


def _begin_training() -> End:
    """The training function is the rank's program, so its end is recorded as the rank's."""
    assert _methods is not None
    recorder = _methods.recorder
    recorder.journal.write("ray", is_trainer=True)
    end_method = functools.partial(_methods.end, _methods.begin(layout.TRAINING, takes_over=True))

    def end(error: BaseException | None) -> None:
        with recorder.lock:
            if error is not None:
                recorder.journal.write("crash", error=recorder.number_error(error))
            else:
                recorder.journal.write("leave", path=0, error=0)
        end_method(None)

    return end
