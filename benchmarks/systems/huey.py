"""Huey on SQLite, with `fsync=True` and no result store.

One worker thread is its best: four were 15-30% slower, and neither a second process nor a
separate file for the queue helped. It deletes a task before running it, so a crash can lose one.
"""

from huey import SqliteHuey

from benchmarks.systems._threaded import ThreadedSystem, wait_while


class Benchmark(ThreadedSystem):
    name = "Huey"
    package = "huey"
    databases = ("sqlite",)
    jobs = ("ledger", "empty", "send")
    guarantee = "at most once"

    def __init__(self, database, broker):
        super().__init__(database, broker)
        self.huey = SqliteHuey(filename=database, fsync=True, results=False)
        self.unhandled()  # connects

        @self.huey.task()
        def handle(order):
            self.handle(order)

        self.task = handle

    def send_one(self, body, priority):
        self.task(body, priority=priority)

    def work_until_empty(self):
        consumer = self.huey.create_consumer(workers=1, periodic=False)
        consumer.start()
        wait_while(lambda: self.huey.pending(limit=1))
        consumer.stop(graceful=True)

    def unhandled(self):
        return self.huey.pending_count()
