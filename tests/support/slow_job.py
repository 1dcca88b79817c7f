"""A DDP job in which chosen ranks are slow in a chosen part of the step. Sleeps stand in for its work.

With no --steps, it runs until the file SCENARIO_RESUME exists. Each line that can be slow ends in `# slow: PART`.
"""

import argparse
import gc
import io
import os
import random
import time

import torch
import torch.distributed as dist
from common import finish, start

parser = argparse.ArgumentParser()
parser.add_argument("--slow", type=int, nargs="*", default=[], help="the slow ranks")
parser.add_argument("--moving", action="store_true", help="another rank is slow in each step")
parser.add_argument("--part", default="loader")
parser.add_argument("--delay", type=float, default=0.03)
parser.add_argument("--first", type=int, default=0, help="the first slow step")
parser.add_argument("--last", type=int, default=10**9)
parser.add_argument("--every", type=int, default=1)
parser.add_argument("--step", type=float, default=0.05, help="seconds of work in a step")
parser.add_argument("--jitter", type=float, default=0.0, help="the share by which all work varies")
parser.add_argument("--steps", type=int, default=10**6)
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_known_args()[0]
rank, device = start()
size, noise = dist.get_world_size(), random.Random(args.seed * 1000 + rank)
step = 0


def delay(part, at=None):
    at = step if at is None else at
    ranks = [random.Random(args.seed * 10**6 + at).randrange(size)] if args.moving else args.slow
    is_slow = part == args.part and rank in ranks and args.first <= at < args.last and at % args.every == 0
    return args.delay * is_slow


def work(share):
    seconds = args.step * share * (1 + args.jitter * noise.uniform(-1, 1))
    torch.cuda._sleep(int(seconds * 1e9)) if device.type == "cuda" else time.sleep(seconds)


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return args.steps

    def __getitem__(self, index):
        time.sleep(0.002 + delay("loader", index))  # slow: loader
        return torch.ones(8)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)

    def forward(self, batch):
        work(0.3)
        time.sleep(delay("forward"))  # slow: forward
        hidden = self.first(batch)
        hidden.register_hook(late_hook)
        return self.second(hidden)


def late_hook(gradient):
    work(0.6)
    time.sleep(delay("backward"))  # slow: backward
    if device.type == "cuda":
        torch.cuda._sleep(int(delay("gpu") * 1e9))


class Optimizer(torch.optim.Optimizer):
    def step(self):
        work(0.1)
        time.sleep(delay("optimizer"))  # slow: optimizer


class State:
    def __reduce__(self):
        time.sleep(delay("checkpoint"))  # slow: checkpoint
        return int, ()


def collect(seconds):
    until = time.perf_counter() + seconds
    while time.perf_counter() < until:
        gc.collect()  # slow: gc


model = torch.nn.parallel.DistributedDataParallel(Model().to(device))
optimizer = Optimizer(model.parameters(), {})
if args.part == "gc":  # A collection then takes about a millisecond.
    gc.freeze()
    kept = [[] for _ in range(30_000)]
for step, batch in enumerate(torch.utils.data.DataLoader(Samples(), num_workers=args.workers)):
    if rank == 0 and step == args.first:
        print("slow from", time.time(), flush=True)
    loss = model(batch.to(device)).sum()
    loss.backward()
    optimizer.step()
    time.sleep(delay("hidden"))  # On a GPU, the step's kernels are still running.
    stop = torch.full((1,), float(os.path.exists(os.environ.get("SCENARIO_RESUME", ""))), device=device)
    if step % 10 == 0:
        dist.all_reduce(stop)
    if stop.item() and step % 10 == 0:
        break
    time.sleep(delay("code"))  # slow: code
    collect(delay("gc"))
    if delay("checkpoint"):
        torch.save(State(), io.BytesIO())
finish()
