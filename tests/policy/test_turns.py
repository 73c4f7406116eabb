"""Which queue a pool serves next, and which handler lends its slot."""

from collections import Counter

import pytest

from ferryq.policy.ordering import QueueOrder
from ferryq.policy.preemption import PATIENCE, should_lend, should_resume


def turns(order, tops, rounds, wanted=10):
    served = Counter()
    for _ in range(rounds):
        first, *_ = order.arrange(tops, holding=lambda queue: False)
        portion = order.portion(first, wanted, wanted, list(tops))
        order.served(first, portion)
        served[first] += portion
    return served


def test_strict_order_ignores_priorities():
    assert turns(QueueOrder("ab", None, strict=True), {"a": -10, "b": 10}, 4) == {"a": 40}


def test_unordered_queues_go_by_priority_and_equals_take_turns():
    order = QueueOrder("abc", None, strict=False)
    assert turns(order, {"a": 0, "b": 5, "c": 5}, 4) == {"b": 20, "c": 20}


def test_weighted_queues_share_and_do_not_save_up():
    order = QueueOrder("ab", {"a": 4}, strict=True)
    turns(order, {"b": 0}, 100)
    served = turns(order, {"a": 0, "b": 0}, 50)
    assert served["a"] / served["b"] == pytest.approx(4, rel=0.1)


def test_a_bands_weight_is_divided_among_the_queues_that_have_it():
    order = QueueOrder("ab", by_band={"high": 8, "low": 2}, strict=False)
    order.weigh({"a": {"high", "low"}, "b": {"low"}})
    assert order.band_weights == {"high": 8, "low": 1}
    assert turns(order, {"a": 10, "b": -10}, 100, wanted=9) == {"a": 450, "b": 50}


def test_weights_limit_for_how_long_a_slot_is_lent():
    assert QueueOrder("a", by_band={"high": 9}, strict=False).lent_by("a", -10) == 9
    assert QueueOrder("ab", {"a": 6, "b": 2}, strict=True).lent_by("b", 0) == 3
    assert QueueOrder("a", strict=False).lent_by("a", 0) == float("inf")


def test_the_least_urgent_handler_lends_first_unless_it_is_slow_to():
    low, normal, high = (0, -10), (0, 0), (0, 10)
    assert should_lend(low, [low, normal], waiting=high, waited=0)
    assert not should_lend(normal, [low, normal], waiting=high, waited=0)
    assert should_lend(normal, [low, normal], waiting=high, waited=PATIENCE)
    assert not should_lend(low, [low], waiting=low, waited=PATIENCE)


def test_a_paused_handler_resumes_when_nothing_more_urgent_waits():
    assert [should_resume((0, 0), it) for it in ((0, -1), (0, 0), (0, 1))] == [True, True, False]
