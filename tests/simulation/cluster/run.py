"""One simulated run of several nodes. The agent, the clients and the checks are those of a run of one."""

import trio

from simulation.cluster.node import run_nodes
from simulation.cluster.server import Server
from simulation.cluster.world import ClusterWorld
from simulation.run import play

QUIET_SECONDS = 1
CATCH_UP_SECONDS = 15
"""How long a subscriber may stay behind a log that is at rest."""


def simulate_cluster(seed, node_count):
    world = ClusterWorld(seed, node_count)
    server = Server(world)
    with server.audit.watching_deliveries():
        return play(world, server, run_nodes, _settle)


async def _settle(world, clients, server):
    """Only watches. Idle nodes poll, which takes most of a run's time, so it returns as soon as it can."""
    quiet_seconds = 0
    while quiet_seconds < CATCH_UP_SECONDS:
        before, was_behind = dict(server.traced), _is_any_behind(clients, server)
        had_plans = any(client.plans for client in clients)  # A call that its client gave up on may yet be committed.
        await trio.sleep(QUIET_SECONDS)
        is_busy = had_plans or server.has_work() or any(client.watching or client.plans for client in clients)
        if is_busy or server.traced != before or not world.is_whole:
            quiet_seconds = 0
        elif was_behind:
            quiet_seconds += QUIET_SECONDS
        else:
            return


def _is_any_behind(clients, server):
    return any(len(client.seen) < server.traced.get(client.id, 0) for client in clients)
