"""One queue ordered by priority: the layout to start with."""

import os

import ferryq

app = ferryq.App(os.environ.get("FERRYQ_DATABASE", "layouts.db"))

reports = app.queue("reports", aging=60)


@reports.handler()
def build(message):
    print(message.body)


if __name__ == "__main__":
    reports.send("monthly archive", priority="low")
    reports.send("daily summary")
    reports.send("a customer is waiting", priority="high")
    app.drain()
