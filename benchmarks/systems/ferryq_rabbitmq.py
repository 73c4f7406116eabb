"""Ferryq on RabbitMQ: a quorum queue for each priority, and a receipt with each ledger row."""

from benchmarks.systems import ferryq


class Benchmark(ferryq.Benchmark):
    databases = ("postgres",)
    broker = "rabbitmq"
    jobs = ("ledger_rabbitmq",)
    most_messages = 50_000

    def install(self):
        self.app.provision()

    @classmethod
    def processes(cls, job):
        return 2

    def drain(self, job):
        super().drain("ledger")
