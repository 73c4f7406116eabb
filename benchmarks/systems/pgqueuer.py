"""PgQueuer on asyncpg and uvloop, with its default, durable tables.

Its best is two processes (10-50% ahead of one, when both cores are free), batches of 1,000 (100
to 500 were slower) and no cap on running tasks (a cap of two batches cost 10-20%). Bulk sends of
1,000 to 10,000 are alike, and a third slower at 50,000. Its statistics are switched off.
"""

from datetime import timedelta

import asyncpg
from msgspec.json import decode, encode  # as quick as Ferryq's own JSON
from pgqueuer import Queries, QueueManager
from pgqueuer.types import QueueExecutionMode

from benchmarks.systems._asynchronous import AsyncSystem
from benchmarks.workload import NORMAL, in_chunks, priority_of, row_of


class Benchmark(AsyncSystem):
    name = "PgQueuer"
    package = "pgqueuer"
    count_unhandled = "select count(*) from pgqueuer"

    def __init__(self, database, broker):
        super().__init__(database, broker)
        self.connection = self.run(asyncpg.connect(database))
        self.queries = Queries.from_asyncpg_connection(self.connection)
        self.manager = QueueManager(self.queries)
        # A failed job stays in the table, where the final check finds it.
        self.handler = self.manager.entrypoint("handle", on_failure="hold")

    @classmethod
    def processes(cls, job):
        return 2

    def install(self):
        self.run(self.queries.install())

    async def asend(self, body, priority):
        await self.queries.enqueue("handle", encode(body), priority)

    def send_many(self, bodies, priority=NORMAL):
        for chunk in in_chunks(bodies, 5000):
            self._enqueue(chunk, [priority] * len(chunk))

    def fill(self, orders):
        self._enqueue(orders, [priority_of(order) for order in orders])

    def drain(self, job):
        async def insert_one(job):
            await self.insert(*row_of(decode(job.payload)))

        async def do_nothing(job):
            pass

        self.handler(insert_one if job == "ledger" else do_nothing)
        self.run(
            self.manager.run(
                mode=QueueExecutionMode.drain,
                batch_size=1000,
                dequeue_timeout=timedelta(milliseconds=20),  # or it idles before it sees the end
                log_aggregation_interval=timedelta(0),
            )
        )

    def serve_on_one_slot(self, handle):
        @self.handler
        async def block_the_loop(job):
            if handle(decode(job.payload)):
                self.manager.shutdown.set()

        self.run(self.manager.run(batch_size=100))

    def close(self):
        self.run(self.connection.close())
        super().close()

    def _enqueue(self, bodies, priorities):
        payloads = [encode(body) for body in bodies]
        self.run(self.queries.enqueue(["handle"] * len(bodies), payloads, priorities))
