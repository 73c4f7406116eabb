"""A queue and a pool for each priority, so that neither can take the other's slots.

Each pool can have hosts of its own: `ferryq worker pool_each:app --pool paying`.
"""

import os

import ferryq

app = ferryq.App(os.environ.get("FERRYQ_DATABASE", "layouts.db"))

paying, trial = app.queue("paying"), app.queue("trial")
app.pool("paying", queues=[paying], concurrency=10)
app.pool("trial", queues=[trial], concurrency=2)


@paying.handler()
@trial.handler()
def convert(message):
    return f"converted {message.body}"


if __name__ == "__main__":
    requests = [paying.request("contract.odt"), trial.request("essay.odt")]
    with app.worker():
        for request in requests:
            print(request.result(timeout=30))
