"""Multi-host JAX, with no torch. Process 1 is `absent`, `stops` before a psum, or `skips` one; otherwise all is well.

The psum runs under jit, under `pmap`, or in a `large` step, which JAX enqueues as it would on a GPU.

needs: jax
"""

import os
import sys
import time

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

me = int(os.environ.get("RANK") or os.environ["SLURM_PROCID"])
count = int(os.environ.get("WORLD_SIZE") or os.environ["SLURM_NTASKS"])
jax.config.update("jax_cpu_collectives_implementation", "gloo")
if "absent" in sys.argv and me == 1:
    time.sleep(3600)  # absent
coordinator = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
jax.distributed.initialize(coordinator, count, me, cluster_detection_method="deactivate")


def total(values):
    return [jax.lax.psum((value @ value.mT).sum(), "hosts") for value in values]


shapes = [(64, 64)] * 20 if "large" in sys.argv else [(1, 1)]
values = [np.ones((jax.local_device_count(), *shape), np.float32) for shape in shapes]
if "pmap" in sys.argv:
    step_function = jax.pmap(total, axis_name="hosts")
else:
    mesh, split = jax.make_mesh((jax.device_count(),), ("hosts",)), PartitionSpec("hosts")
    values = [jax.make_array_from_process_local_data(NamedSharding(mesh, split), value) for value in values]
    step_function = jax.jit(jax.shard_map(total, mesh=mesh, in_specs=split, out_specs=PartitionSpec()))

for step in range(6):
    if (me, step) == (1, 3) and "stops" in sys.argv:
        time.sleep(3600)  # stops
    if (me, step) == (1, 3) and "skips" in sys.argv:
        continue
    sums = step_function(values)
    print(me, step, np.asarray(sums[0].addressable_data(0)))
