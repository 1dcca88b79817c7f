"""Which rule wins. In each list, the first entry that finds something gives the verdict.

The entries run from the surest explanation to the weakest, because a weak one is mostly the consequence of a sure one.
There are three lists because the sources of evidence prove different things. `combined.py` has the entries that
report the findings of several rules together. `code_or_machine.py` then weighs the result against the nodes' faults.
"""

from ...model import Job
from . import combined
from .all_called import all_called
from .all_to_all_splits import all_to_all_splits
from .base import Check
from .combined import first_of, if_named, only, with_sample_span
from .different_roots import different_roots
from .exit_hang import exit_hang
from .exit_with_queued_work import exit_with_queued_work
from .first_collective import first_collective
from .host_failure import host_failure
from .late_rank import late_rank
from .nccl_error import nccl_error
from .network_fault import StuckSockets, network_fault
from .no_activity import no_activity
from .node_lost import node_lost
from .other_world_died import other_world_died
from .possible_conflict import possible_conflict
from .rank_ahead import rank_ahead
from .rank_frozen import Halted, rank_frozen
from .rank_not_running import rank_not_running
from .ranks_not_visible import ranks_not_visible
from .ras_counts import ras_counts
from .rendezvous_incomplete import rendezvous_incomplete
from .reported_absent import reported_absent
from .reported_mismatch import reported_mismatch
from .setup_error import setup_error
from .silent_rank_died import silent_rank_died
from .stack_outlier import stack_outlier
from .thread_race import thread_race
from .torchrun_waiting import torchrun_waiting
from .unanswered_p2p import unanswered_p2p
from .unexplained_logs import unexplained_logs
from .unexplained_samples import unexplained_samples
from .unknown_member import unknown_member
from .unknown_rank_died import unknown_rank_died
from .waiting_elsewhere import waiting_elsewhere
from .waiting_for_gpu import waiting_for_gpu
from .waiting_outside_collectives import waiting_outside_collectives
from .wrong_rank_count import wrong_rank_count

# For `run`, where the probe has recorded every call.
LIVE: tuple[Check, ...] = (
    wrong_rank_count,
    torchrun_waiting,
    combined.network_and_proven_conflicts,
    combined.setup_fault_and_missing_ranks,
    thread_race,
    all_to_all_splits,
    other_world_died,
    combined.all_stall_causes,
    exit_with_queued_work,
    ranks_not_visible,
    unknown_member,
    possible_conflict,
    waiting_for_gpu,
    all_called,
    exit_hang,
    waiting_outside_collectives,
    combined.unless_actors_are_idle(no_activity),
)

# Rules that need no list of operations. Each is tried twice: first for a culprit, and much later for suspects.
_HINTS: tuple[Check, ...] = (
    rank_frozen,
    reported_absent,
    ras_counts,
    waiting_elsewhere,
    first_of(different_roots, unanswered_p2p, stack_outlier),
    first_of(combined.unless_conflict(silent_rank_died), combined.silent_ranks),
)

# For `analyze` on logs, dumps and stacks.
LOGS: tuple[Check, ...] = (
    setup_error,
    combined.crash_and_conflicts,
    combined.network_and_culprits,
    nccl_error,
    if_named(combined.stall_causes_in_logs),
    *map(if_named, _HINTS),
    host_failure,
    combined.undecided_conflicts,
    unknown_rank_died,
    rank_ahead,
    combined.all_suspects,
    reported_mismatch,
    rendezvous_incomplete,
    *_HINTS,
    possible_conflict,
    first_collective,
    late_rank,
    unexplained_logs,
)

# For `attach`, which samples a running job and also reads its logs. What /proc and Slurm show comes first.
ATTACH: tuple[Check, ...] = (
    only(Halted, rank_frozen),
    node_lost,
    only(StuckSockets, network_fault),
    with_sample_span(if_named(first_of(*LOGS))),
    with_sample_span(rank_not_running),
    with_sample_span(first_of(*LOGS)),
    with_sample_span(unexplained_samples),
)


def order_for(job: Job) -> tuple[Check, ...]:
    if job.watched:
        return LIVE
    return ATTACH if job.attached else LOGS
