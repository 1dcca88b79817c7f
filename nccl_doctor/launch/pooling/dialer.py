"""The link on every node but rank 0's: sends this node's evidence, and follows the leader's requests."""

import time
from collections.abc import Callable

from ...node.rundir_paths import RunDir
from ...rundir.schema import Manifest
from .answers import Answers
from .connection import Connection
from .messages import Update
from .mirror import Mirror

IDLE_UPDATE_EVERY = 5.0
"""Even without news, the listener is written to this often. Only an answer shows that the connection is alive."""


class SameDirectory(Exception):
    """The listener has this very run directory, so there is nothing to copy."""


class Dialer:
    """It lasts for one connection. The mirror outlasts it."""

    def __init__(
        self, run: RunDir, manifest: Manifest, mirror: Mirror, connection: Connection, warn: Callable[[str], None]
    ) -> None:
        self._manifest = manifest
        self._mirror = mirror
        self._connection = connection
        self._answers = Answers(run, warn)
        connection.send(Update(manifest.run, manifest.job))

    def step(self) -> None:
        """Does what is due, without waiting. Afterwards the connection waits for nothing only if all has been sent."""
        connection = self._connection
        try:
            while (reply := connection.receive()) is not None:
                if reply.request.run == self._manifest.run:
                    raise SameDirectory
                self._mirror.hear(reply.request, reply.result)
        finally:  # The last reply before the connection closed may be the request to end the job.
            self._mirror.write()
        if not connection.is_waiting:
            node = self._answers.take(self._mirror.numbers) if self._mirror.is_following else None
            if node is not None or time.monotonic() - connection.sent_at > IDLE_UPDATE_EVERY:
                connection.send(Update(self._manifest.run, self._manifest.job, node))
