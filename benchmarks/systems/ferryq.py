"""Ferryq, with every setting that a scenario does not name at its default."""

import threading

import ferryq
from benchmarks.systems import System
from benchmarks.workload import NORMAL, insert_statement, priority_of, row_of
from tests.support.databases import is_postgres


class Benchmark(System):
    name = "Ferryq"
    package = "ferryq"
    databases = ("sqlite", "postgres")
    jobs = ("ledger", "ledger_many", "empty", "send", "send_many")

    def __init__(self, database, broker):
        super().__init__(database, broker)
        self.app = ferryq.App(database, broker=broker)
        self.queue = self.app.queue("orders")
        self.queue.stats()  # connects

    @classmethod
    def guarantee_for(cls, job):
        return "writes exactly once" if job.startswith("ledger") else super().guarantee_for(job)

    def send_one(self, body, priority):
        self.queue.send(body, priority=priority)

    def send_many(self, bodies, priority=NORMAL):
        self.queue.send_many(bodies, priority=priority)

    def fill(self, orders):
        self.queue.send_many(ferryq.Outgoing(each, priority=priority_of(each)) for each in orders)

    def drain(self, job):
        insert = insert_statement(self.database)

        def insert_one(message, tx):
            tx.execute(insert, row_of(message.body))

        def insert_all(messages, tx):
            tx.executemany(insert, [row_of(message.body) for message in messages])

        def copy_all(messages, tx):
            with tx.cursor().copy("copy ledger from stdin") as copy:
                for message in messages:
                    copy.write_row(row_of(message.body))

        def do_nothing(message):
            pass

        match job:
            case "ledger":
                self.queue.transacted(batch=100)(insert_one)
                self.app.drain()
            case "ledger_many":
                write_all = copy_all if is_postgres(self.database) else insert_all
                self.queue.transacted_many(batch=1000)(write_all)
                self.app.drain()
            case "empty":
                self.queue.handler()(do_nothing)
                self.app.drain(concurrency=16)

    def serve_on_one_slot(self, handle):
        finished = threading.Event()

        @self.queue.transacted(batch=100)
        def handle_one(message, tx):
            if handle(message.body):
                finished.set()

        with self.app.worker(concurrency=1):
            finished.wait()

    def unhandled(self):
        stats = self.queue.stats()
        return stats.ready + stats.delayed + stats.running + stats.dead

    def close(self):
        self.app.close()
