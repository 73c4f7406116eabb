"""Live workers and their pools."""

import msgspec
from msgspec import Struct

from ferryq.storage import workers
from ferryq.storage.link import Link


class PoolView(Struct):
    name: str
    queues: list[str]
    size: int
    busy: int
    priorities: dict[str, list[int]] = {}
    """For the queues of which it serves only some."""

    def serves(self, queue: str, priority: int) -> bool:
        return queue in self.queues and priority in self.priorities.get(queue, [priority])


class WorkerView(Struct):
    host: str
    pid: int
    pools: list[PoolView]

    @property
    def queues(self) -> set[str]:
        return {queue for pool in self.pools for queue in pool.queues}


def live_workers(link: Link) -> list[WorkerView]:
    found = msgspec.convert(workers.live(link), list[WorkerView])
    return sorted(found, key=lambda worker: (worker.host, worker.pid))
