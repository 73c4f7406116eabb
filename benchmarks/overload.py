"""Overload one queue, and plot each priority's wait under strict order, weights and aging.

One slot handles at most 200 messages a second. During a rush, high messages alone are that many.
"""

import argparse
import statistics
import time
from contextlib import closing
from pathlib import Path

import ferryq
from benchmarks import plotting, servers
from tests.support.waiting import wait_until

HANDLER_SECONDS = 0.005
TICK = 0.05
DURATION = 20
RUSH_STARTS, RUSH_ENDS = 2, 10
CALM = {"high": 1, "normal": 1, "low": 1}  # messages a tick
RUSH = {"high": 10, "normal": 1, "low": 1}
COLOURS = {"high": plotting.ORANGE, "normal": plotting.BLUE, "low": plotting.GREY}
POLICIES = {
    "Strict order": {},
    "Weights 8 : 1 : 1": {"weights": {"high": 8, "normal": 1, "low": 1}},
    "Aging, a point every 0.1 s": {"aging": 0.1},
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overload", description=__doc__)
    parser.add_argument("--database", choices=servers.DATABASES, default="sqlite")
    parser.add_argument("--output", type=Path, default=plotting.IMAGES / "overload.svg")
    options = parser.parse_args()
    by_policy = {}
    for title, settings in POLICIES.items():
        with servers.DATABASES[options.database]() as database:
            by_policy[title] = overload(database, **settings)
        print(f"{title}: {describe(by_policy[title])}")
    plotting.save(draw(by_policy), options.output)


def overload(database, *, weights=None, aging=None):
    """For each priority, when each of its messages was sent and how long it waited."""
    waits = {priority: [] for priority in CALM}
    with closing(ferryq.App(database)) as app:
        queue = app.queue("work", aging=aging)
        app.pool("all", queues=["work"], weights=weights, concurrency=1)

        @queue.handler()
        def handle(message):
            priority, sent = message.body
            waits[priority].append((sent, time.monotonic() - started - sent))
            time.sleep(HANDLER_SECONDS)

        with app.worker():
            started = time.monotonic()
            total = send_traffic(queue, started)
            wait_until(lambda: sum(map(len, waits.values())) == total, timeout=60)
    return waits


def send_traffic(queue, started):
    total = 0
    for tick in range(round(DURATION / TICK)):
        time.sleep(max(0, started + tick * TICK - time.monotonic()))
        now = time.monotonic() - started
        traffic = RUSH if RUSH_STARTS <= now < RUSH_ENDS else CALM
        total += queue.send_many(
            ferryq.Outgoing([priority, now], priority=priority)
            for priority, count in traffic.items()
            for _ in range(count)
        ).sent
    return total


def describe(waits):
    parts = []
    for priority, samples in waits.items():
        in_rush = [wait for sent, wait in samples if RUSH_STARTS <= sent < RUSH_ENDS]
        parts.append(f"{priority} {statistics.median(in_rush):.1f} s (longest {max(in_rush):.1f})")
    return "median wait in the rush: " + ", ".join(parts)


def draw(by_policy):
    figure, panels = plotting.panels(len(by_policy), 3.2, sharex=True, sharey=True)
    for panel, (title, waits) in zip(panels, by_policy.items(), strict=True):
        panel.axvspan(RUSH_STARTS, RUSH_ENDS, color="0.94", label="rush of high messages")
        for priority, samples in waits.items():
            sent, waited = zip(*sorted(samples), strict=True)
            panel.plot(sent, waited, color=COLOURS[priority], label=priority)
        panel.set(title=title, xlabel="Sent at, seconds")
    panels[0].set_ylabel("Wait, seconds")
    panels[-1].legend(frameon=False)
    return figure


if __name__ == "__main__":
    main()
