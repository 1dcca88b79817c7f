"""What the scenarios with plain Ray actors share. On a cluster, the last rank gets a node of its own."""

import socket

import ray


def create(actor_class, size, **options):
    """One actor for each rank, named worker0, worker1 and so on. Also returns a rendezvous address for them."""
    here = ray.get_runtime_context().get_node_id()
    nodes = sorted((node for node in ray.nodes() if node["Alive"]), key=lambda node: node["NodeID"] != here)
    actors = []
    for rank in range(size):
        node = nodes[-1 if rank == size - 1 else 0]["NodeID"]
        place = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False)
        actors.append(actor_class.options(name=f"worker{rank}", scheduling_strategy=place, **options).remote())
    with socket.create_server(("", 0)) as server:
        return actors, f"tcp://{nodes[0]['NodeManagerAddress']}:{server.getsockname()[1]}"
