"""Hand-built heartbeat timing: a job whose ranks work for given milliseconds, and wait for the rest of the step."""

from nccl_doctor.rundir.timing import NodeTiming, RankTiming, Spot, Window
from nccl_doctor.stragglers.tracker import Tracker

USUAL = {"loader": 2, "forward": 16, "backward": 32}
LINES = [("/job/data.py", 40, "__getitem__")]


def timed(rank, step=80, *, more=None, usual=USUAL, role=0, peers=(), world="4/1", first=100, fastest=None, **fields):
    """`more` is the rank's extra milliseconds by activity. All of them are spent at data.py:40."""
    more = more or {}
    shares = {name: (usual.get(name, 0) + more.get(name, 0)) / step for name in {**usual, **more}}
    has_gpu, throttled = fields.pop("has_gpu", False), fields.pop("throttled", "")
    follows_sync, busy, seconds = fields.pop("follows_sync", False), sum(shares.values()), step / 1000
    defaults = {
        "median_step": seconds, "steps": (seconds,) * 3, "busy": (busy,) * 3, "error": 0.005, "pauses": None,
        "synced": (1 - busy) * has_gpu, "status": (0, 0), "activities": shares,
        "spots": [Spot(name, 0, time / step, follows_sync) for name, time in more.items()],
    }  # fmt: skip
    window = Window(first=first, last=first + 60, step=seconds, **defaults | fields)
    fastest = (fastest / 1000, sum(usual.values()) / 1000) if fastest else (seconds, busy * seconds)
    return RankTiming(rank, world, role, list(peers), has_gpu, fastest, throttled, [window])


def nodes(ranks, per_host=8):
    return [
        (f"gpu-a{at // per_host + 1:02}", NodeTiming(ranks[at : at + per_host], LINES))
        for at in range(0, len(ranks), per_host)
    ]


def tracker():
    return Tracker(lambda ago: "14:02:11")


def judged(*ranks, per_host=8):
    found = tracker()
    found.update(nodes(list(ranks), per_host), 10.0)
    return found.timing()


def named(*ranks):
    return [(one.rank, one.slowdown) for one in judged(*ranks).stragglers]
