import pytest

from ferryq import insight
from ferryq.storage import counting


def census(app, *queues):
    """Each queue's size and whether that is estimated, when a thousand count as a great many."""
    with app.store.database.connection() as connection:
        tallies = counting.census(connection, list(queues), affordable=1000)
    return [(tally.counts.total(), tally.estimated) for tally in tallies.values()]


def test_oldest_age_is_per_priority_and_starts_when_a_delay_ends(app, advance):
    orders = app.queue("orders")
    assert orders.stats().oldest_age is None
    orders.send(1, priority="low")
    orders.send(2, delay=600)
    orders.send(3, priority=5, delay=5000)
    advance(1000)
    orders.send(4, priority="low")

    stats = orders.stats()

    assert stats.oldest_age == stats.by_priority["low"].oldest_age == pytest.approx(1000, abs=30)
    assert stats.by_priority[0].oldest_age == pytest.approx(400, abs=30)
    assert stats.by_priority["high"].oldest_age is None
    assert (stats.ready, stats.delayed, stats.estimated) == (3, 1, False)


def test_oldest_age_looks_past_a_busy_tenant(app, advance):
    orders = app.queue("orders")
    orders.send(1, tenant="zoe")
    advance(500)
    orders.send_many(range(100), tenant="abe")
    assert orders.stats().oldest_age == pytest.approx(500, abs=30)


def test_a_great_many_messages_are_estimated_and_a_few_beside_them_stay_exact(app, multiply):
    orders, mail = app.queue("orders"), app.queue("mail")
    orders.send_many(range(7), priority="high")
    mail.send_many(range(123))
    orders.send(0, delay=999)
    multiply(160_000)

    stats = orders.stats()

    assert stats.estimated
    assert stats.delayed == pytest.approx(160_000, rel=0.02)
    assert stats.by_priority["high"].ready == 7
    assert (mail.stats().ready, mail.stats().estimated) == (123, False)
    [view] = insight.overview(app, ["orders"]).queues
    assert view.estimated
    assert view.priorities[-1].arrival_rate == pytest.approx(160_000 / 60, rel=0.02)


@pytest.mark.parametrize("options", [{}, {"delay": 999}, {"order_key": "k"}])
def test_a_long_run_is_estimated_in_any_state(app, options):
    orders = app.queue("orders")
    orders.send_many(range(1500), **options)
    orders.send_many(range(7), priority="high")
    app.queue("mail").send_many(range(123))
    orders.send_many(range(1500), **options)
    assert census(app, "orders") == [(pytest.approx(3007, rel=0.02), True)]
    assert census(app, "mail") == [(123, False)]


def test_a_gap_in_the_keys_does_not_inflate_the_estimate(app, sql):
    orders = app.queue("orders")
    orders.send_many(range(5000))
    sql("update ferryq_messages set seq = seq + 50000 where seq > 1")
    assert census(app, "orders") == [(pytest.approx(5000, rel=0.05), True)]


def test_a_count_that_the_sample_missed_is_a_floor_and_says_so(app, sql):
    orders = app.queue("orders")
    orders.send_many(range(5000))
    sql("update ferryq_messages set seq = seq + 1000000000000 where seq > 1")
    assert census(app, "orders") == [(2000, True)]


def test_sessions_count_as_their_messages_in_an_estimate(app):
    orders = app.queue("orders")
    with app.transaction():
        for number in range(400):
            with orders.session(f"s{number}") as session:
                for part in range(3):
                    session.send(part)
    assert census(app, "orders") == [(1200, True)]


def test_many_queues_with_odd_names_are_counted_apart(app):
    names = ["a", "a b", "state 2 a", "a/b", "é'\"%s :x", "{,}\\", "NULL", "7"]
    for size, name in enumerate(names, 1):
        app.queue(name).send_many(range(size))
        app.queue(name).send_many(range(size * 2), delay=999)
    app.runtime.queues.clear()
    found = {queue.name: (queue.ready, queue.delayed) for queue in insight.overview(app).queues}
    assert found == {name: (size, size * 2) for size, name in enumerate(names, 1)}


def test_messages_spread_over_many_queues_are_estimated_together(app):
    for number in range(20):
        app.queue(f"q{number}").send_many(range(200))
    app.queue("small").send_many(range(3))

    *large, small = census(app, *app.queues)

    assert large == [(pytest.approx(200, rel=0.1), True)] * 20
    assert small == (3, False)
    assert census(app, "q3") == [(200, False)]
