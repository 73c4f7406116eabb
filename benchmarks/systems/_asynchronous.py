"""What the asyncio peers on PostgreSQL share: uvloop, and asyncpg for the ledger."""

import asyncio

import asyncpg
import uvloop

from benchmarks.systems import System
from benchmarks.workload import priority_of

CONNECTIONS = 8  # for each process; 4 were about as quick, 16 slower


class AsyncSystem(System):
    databases = ("postgres",)
    jobs = ("ledger", "empty", "send", "send_many")
    count_unhandled: str

    def __init__(self, database, broker):
        super().__init__(database, broker)
        self._runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
        self.run = self._runner.run
        self._pool = self.run(open_pool(database))

    def send_one(self, body, priority):
        self.run(self.asend(body, priority))

    def send(self, orders):
        async def send_each():
            for order in orders:
                await self.asend(order, priority_of(order))

        self.run(send_each())

    async def asend(self, body, priority):
        raise NotImplementedError

    async def insert(self, *row):
        await self._pool.execute("insert into ledger values ($1, $2, $3)", *row)

    def unhandled(self):
        return self.run(self._pool.fetchval(self.count_unhandled))

    def close(self):
        self.run(self._pool.close())
        self._runner.close()


async def open_pool(database):
    async def keep_session(connection):
        """By default asyncpg spends a round trip resetting each connection it takes back."""

    size = {"min_size": CONNECTIONS, "max_size": CONNECTIONS}
    return await asyncpg.create_pool(database, reset=keep_session, **size)
