"""The processes of a worker's ranks: starting them, and joining them into a topology.

Run as a module, this is one follower: `python -m baton_engine.ranks.processes ROLE RANK STORE`.
"""

import faulthandler
import sys
from datetime import timedelta
from typing import NoReturn, cast

from baton_core.children import Child
from baton_core.errors import StartupError
from baton_core.layout import Role
from baton_core.network import LOOPBACK, is_loopback_alias, local_host_towards, split_address
from baton_core.process import exit_with
from baton_core.settings import Settings
from baton_engine.config.engine_config import EngineConfig
from baton_engine.distributed.device_thread import DeviceThread
from baton_engine.distributed.process_groups import (
    Interface,
    PeerLostError,
    ProcessGroup,
    Store,
    host_store,
    join_store,
)
from baton_engine.distributed.topology import Topology
from baton_engine.ranks.loading import load_rank, open_checkpoint, preflight

LOST_PEER_STATUS = 3  # of a follower that ends only because another rank did

_ASSEMBLY_PATIENCE = timedelta(hours=1)  # other machines may still be starting, or downloading


def open_meeting_point(settings: Settings) -> Store:
    """The store at which the ranks of this worker find each other."""
    host, port = split_address(settings.dist_init_addr or f"{LOOPBACK}:0")
    if settings.nnodes > 1 and is_loopback_alias(host):
        raise StartupError(
            f"--dist-init-addr: {host} resolves to a loopback address here, so the other machines "
            "could not connect; give an IP address"
        )
    store = host_store(host, port)
    store.set_timeout(_ASSEMBLY_PATIENCE)
    return store


def start_followers(settings: Settings, role: Role, meeting_point: str) -> list[Child]:
    """A process for each of this machine's ranks, except the leader."""
    count = settings.layout(role).ranks // settings.nnodes
    return [
        Child(
            f"rank {rank}",
            [sys.executable, "-m", __name__, role, str(rank), meeting_point],
            settings.as_environment(),
        )
        for rank in range(settings.node_rank * count, (settings.node_rank + 1) * count)
        if rank > 0
    ]


def connect(store: Store, config: EngineConfig, rank: int, thread: DeviceThread) -> Topology:
    interface = Interface(local_host_towards(store.host))

    def join(members: range) -> ProcessGroup:
        name = ",".join(map(str, members))
        group = ProcessGroup(store, name, members.index(rank), len(members), interface, thread)
        group.connect(config.device)
        return group

    return config.topology(rank, join)


def _follow(role: Role, index: int, meeting_point: str) -> NoReturn:
    settings = Settings.load()
    config, ops = preflight(settings, role, index)
    checkpoint = open_checkpoint(config)
    store = join_store(meeting_point, _ASSEMBLY_PATIENCE)
    if store.add(f"rank {index}", 1) > 1:  # the addresses in the store are stale, so it would hang
        raise StartupError("the leader has met this rank before, and has to restart too")
    host = settings.peer_host if settings.node_rank == 0 else local_host_towards(store.host)
    thread = DeviceThread()
    rank = load_rank(config, checkpoint, ops, connect(store, config, index, thread), host)
    thread.hand_over()
    del checkpoint  # unmaps the files
    while True:
        # The leader's watchdog comes first. This one is for a leader that is itself frozen or cut
        # off, and works while the main thread is stuck in native code.
        faulthandler.dump_traceback_later(2 * settings.watchdog_timeout, exit=True)
        rank.follow()


if __name__ == "__main__":
    try:
        _follow(cast(Role, sys.argv[1]), int(sys.argv[2]), sys.argv[3])
    except StartupError as error:
        exit_with(str(error))
    except PeerLostError as error:
        exit_with(str(error), LOST_PEER_STATUS)
    except RuntimeError as error:
        exit_with(str(error).partition("\n")[0])
