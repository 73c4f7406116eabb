"""One queue, one table that its handlers write to, and the worker processes that serve it."""

import os
from contextlib import closing
from pathlib import Path

import ferryq
from tests.support import databases
from tests.support.processes import Process
from tests.support.waiting import wait_until

SHORT_LEASE = 1.0


class Stage:
    """What a handler can reach, in whichever process it runs."""

    def __init__(self, database, directory):
        self.database, self.directory = database, Path(directory)
        self.on_postgres = databases.is_postgres(database)

    def write(self, tx, item):
        tx.execute(
            databases.with_placeholders(self.database, "insert into done values (?)"), [item]
        )

    def note(self, event):
        """Unlike a write, a note survives a rollback and a kill."""
        with (self.directory / event).open("a") as notes:
            notes.write(f"{os.getpid()}\n")

    def noted(self, event):
        """The process of each such note so far."""
        path = self.directory / event
        return list(map(int, path.read_text().split())) if path.exists() else []

    def is_first(self, event):
        self.note(event)
        return len(self.noted(event)) == 1

    def wait_for(self, event, timeout=40):
        return wait_until(lambda: self.noted(event), timeout)


class Scene(Stage):
    """The test's side of it."""

    def __init__(self, database, directory):
        super().__init__(database, directory)
        self.directory.mkdir()
        self.app = ferryq.App(database)
        self.queue = self.app.queue("jobs", retry_delay=0)
        self._processes = []
        self.sql("create table done (item integer)")

    def close(self):
        for process in self._processes:
            process.kill()
        self.app.close()

    def sql(self, text, params=()):
        return databases.execute(self.database, text, params)

    @property
    def done(self):
        return [item for (item,) in self.sql("select item from done order by item")]

    def start(self, function, *arguments, **options):
        """Run `function(stage, ...)` in a process."""
        stage = Stage(self.database, self.directory)
        self._processes.append(Process(function, stage, *arguments, **options))
        return self._processes[-1]

    def worker(self, handler, *, plain=False, queue=None, **options):
        """A process whose handler is `handler(stage, message, tx)`, with no `tx` if plain."""
        queue = {"lease": SHORT_LEASE, "retry_delay": 0} if queue is None else queue
        return self.start(_work, handler, plain, queue, options)

    def wait_until_settled(self, timeout=40):
        def is_settled():
            stats = self.queue.stats()
            return not stats.ready + stats.delayed + stats.running

        wait_until(is_settled, timeout, pause=0.03)


def record(stage, message, tx):
    stage.write(tx, message.body)


def _work(stage, handler, plain, queue_options, options):
    with closing(ferryq.App(stage.database)) as app:
        queue = app.queue("jobs", **queue_options)
        if plain:
            queue.handler(**options)(lambda message: handler(stage, message, None))
        else:
            queue.transacted(**options)(lambda message, tx: handler(stage, message, tx))
        app.worker().run()
