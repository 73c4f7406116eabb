"""A queue for each priority, and one pool that always serves the earlier queue first."""

import os

import ferryq

app = ferryq.App(os.environ.get("FERRYQ_DATABASE", "layouts.db"))

receipts = app.queue("receipts", retry_delay=1)
newsletters = app.queue("newsletters", retry_delay=600, attempts=3)
app.pool("mail", queues=[receipts, newsletters], concurrency=8)


@receipts.handler()
@newsletters.handler()
def send_mail(message):
    print(message.body)


if __name__ == "__main__":
    newsletters.send_many(["newsletter 1", "newsletter 2"])
    receipts.send("receipt")
    app.drain()
