"""The workers whose leases are in force."""

import msgspec
from msgspec import Struct

from ferryq.storage.link import Link


class PoolView(Struct):
    name: str
    queues: list[str]
    size: int
    busy: int


class WorkerView(Struct):
    host: str
    pid: int
    pools: list[PoolView]

    @property
    def queues(self) -> set[str]:
        return {queue for pool in self.pools for queue in pool.queues}


def live_workers(link: Link) -> list[WorkerView]:
    database = link.database
    workers = [
        msgspec.json.decode(details, type=WorkerView)
        for id, until, details in link.rows("select id, expires_at, details from ferryq_workers")
        if database.lease_end(id, until) >= database.now()
    ]
    return sorted(workers, key=lambda worker: (worker.host, worker.pid))
