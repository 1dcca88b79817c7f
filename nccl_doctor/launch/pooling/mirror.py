"""A dialer's side of the run directory: stands in there for the leader on rank 0's node.

It takes the directory's lease, by writing the leader's requests to request.json with a rank below every real one. When
the leader falls silent, the lease runs out, and this node's launcher takes it as it would from any other leader.

Either may thus have asked the node agent for a snapshot, so requests are numbered anew here. `Answers` undoes that.
"""

import math
import time

import msgspec
from msgspec.structs import replace

from ...model import Outcome, Verdict
from ...node.rundir_paths import RunDir, slowdown
from ...rundir import schema
from ...rundir.schema import Request
from ..leader_lease import EXPIRES_AFTER, NUMBER_GAP
from . import files, messages
from .messages import Result

LEADER = "(link)"
MAX_REMEMBERED = 16


class Mirror:
    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._leaders: Request | None = None
        self._heard_at = -math.inf
        self._written: Request | None = None
        self._result = Result()
        self._is_result_stored = False
        self.numbers: dict[int, int] = {}
        """The leader's number for each of the latest requests that were passed on, by its number here."""

    @property
    def is_following(self) -> bool:
        return self._leaders is not None

    def hear(self, request: Request, result: Result | None) -> None:
        if self._leaders is None or request.run != self._leaders.run:
            self._leaders, self._written, self.numbers = None, None, {}
            if request.action in ("close", "kill"):  # That run ended without this launcher, as before a pod's restart.
                return
        if request != self._leaders:
            self._leaders, self._heard_at = request, time.monotonic()
        if result is not None:
            self._result, self._is_result_stored = result, False

    def write(self) -> None:
        """Brings the directory up to date, unless the leader's lease has run out or the run is closed here."""
        leaders, local = self._leaders, schema.peek(self._run.request, Request)
        if leaders is None or local is None or local.action in ("close", "kill"):
            return
        if time.monotonic() - self._heard_at > EXPIRES_AFTER * slowdown(leaders.nodes) / 2:
            return
        is_held = local == self._written
        if not leaders.leader and not (is_held and local.leader):  # The leader has exited, and leaves the job to us.
            return
        request = self._translated(leaders, local, is_held)
        if not (is_held and self._is_result_stored):
            self._store_result()
        if request != local:
            schema.write(self._run.request, request, writer=files.WRITER)
            self._written = request

    def _translated(self, leaders: Request, local: Request, is_held: bool) -> Request:
        number = local.number
        if not is_held:
            self.numbers = {}
        if leaders.number and leaders.number != self.numbers.get(number):
            number += 1 if is_held else 2 * NUMBER_GAP  # Past any number that the launcher is posting just now.
            self.numbers = dict([*self.numbers.items(), (number, leaders.number)][-MAX_REMEMBERED:])
        return replace(leaders, number=number, run=local.run, leader=LEADER if leaders.leader else "", rank=-1)

    def _store_result(self) -> None:
        """Copies the verdict, and the outcome as far as it is about this node."""
        if outcome := messages.parse(self._result.outcome, Outcome):
            number = max((ours for ours, theirs in self.numbers.items() if theirs <= outcome.request), default=0)
            outcome = replace(outcome, request=number, unheard={}, running=[], partial=True)
            files.store(self._run.outcome, msgspec.json.encode(outcome))
        verdict = self._result.verdict
        files.store(self._run.verdict, verdict if messages.parse(verdict, Verdict) else b"")
        self._is_result_stored = True
