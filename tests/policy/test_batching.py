"""The batching state machine, with no database and no clock."""

from collections import Counter, deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ferryq.policy.batching import CONTENTION_LASTS, Abort, Batching, Closed, Recovery, Rules

CALM = {"stopping": False, "overtaken": False, "writer_waiting": False}
NOTHING_NEXT = {"plain_next": False, "session_next": False}
ATTEMPTS = 3
FAULTS = ["error", "decline", "timeout", "commit", "conflict"]


def test_rule_2_a_batch_closes_at_80_percent_of_its_timeout():
    plan = Batching(Rules(timeout=10)).plan(now=0)
    assert plan.closes_early(7.99, **CALM) is None
    assert plan.closes_early(8, **CALM) is Closed.TIME


@pytest.mark.parametrize(("running", "at_fault"), [(0, "a"), (1, None)])
def test_rule_2_a_timeout_blames_only_a_message_that_had_all_of_it(running, at_fault):
    recovery = Batching(Rules()).aborted("abc", Abort.TIMEOUT, running, now=0, replay=False)
    assert recovery.at_fault == at_fault


def test_rule_3_singles_last_until_more_than_twice_batch_are_read():
    batching = Batching(Rules(batch=3))
    batching.aborted("abc", Abort.ERROR, 1, now=0, replay=False)
    batching.aborted("a", Abort.ERROR, 0, now=0, replay=False)
    limits = []
    for _ in range(7):
        limits.append(batching.limit)
        batching.committed(1, 0, 0)
    assert limits == [1] * 6 + [3]


def test_rule_4_a_conflict_blames_nobody_and_makes_batches_fewer_and_smaller_for_a_while():
    batching = Batching(Rules(batch=8, concurrent=True))
    assert batching.may_open(1, now=0)
    recovery = batching.aborted("abcdefgh", Abort.CONFLICT, 3, now=0, replay=False)
    assert recovery == Recovery(returned="abcdefgh")
    assert (batching.limit, batching.may_open(1, now=1)) == (4, False)
    for _ in range(3):
        batching.committed(batching.limit, 0, 0)
    assert (batching.limit, batching.may_open(1, now=CONTENTION_LASTS)) == (8, True)


def test_rule_4_another_batch_opens_for_a_full_one_or_beside_a_slow_one():
    worth_opening = Batching(Rules(batch=20, concurrent=True)).worth_opening
    assert not worth_opening(19, [0.001])
    assert worth_opening(20, [0.001])
    assert worth_opening(1, [1.0])


@pytest.mark.parametrize(("each_computes", "most"), [(0.5, 1), (0.3, 2), (0.15, 4), (0.05, 12)])
def test_rule_4_no_more_batches_open_than_keep_one_core_busy(each_computes, most):
    batching = Batching(Rules(batch=20, concurrent=True))
    batching.width.observe(2, steady=1.0, processor=2 * each_computes)
    assert batching.worth_opening(20, [0.001] * (most - 1))
    assert not batching.worth_opening(20, [0.001] * most)
    assert batching.worth_opening(20, [1.0] * most)


def test_rule_5_handlers_that_share_a_transaction_keep_the_strictest_terms():
    lax = Rules("auto", 60, concurrent=True, isolation="serializable", on_abort="isolate")
    assert Rules.strictest([lax]) == lax
    assert Rules.strictest([lax, Rules(7, 5)]) == Rules(7, 5, isolation="serializable")


@pytest.mark.parametrize(
    ("news", "closed"), [("overtaken", Closed.URGENT), ("writer_waiting", Closed.WRITER)]
)
def test_rule_6_a_batch_makes_way(news, closed):
    assert Batching(Rules()).plan(now=0).closes_early(0, **CALM | {news: True}) is closed


def settle(scripts, rules, as_list):
    """Play the worker. A message's script lists how its tries fail before one succeeds.

    Gives the committed messages and the attempts that each used.
    """
    batching, scripts = Batching(rules), [deque(script) for script in scripts]
    line, replays = deque(range(len(scripts))), deque()
    committed, attempts = [], Counter()
    for now in range(100 * len(scripts) + 1):
        if not line and not replays:
            return sorted(committed), attempts
        replaying = bool(replays)
        batch = replays.popleft() if replays else take(line, batching.limit)
        faults = [(place, scripts[n][0]) for place, n in enumerate(batch) if scripts[n]]
        if not faults:
            committed += batch
            batching.committed(len(batch), 0.001 * len(batch), 0.001)
            continue
        place, fault = min(faults, key=lambda found: found[1] == "commit")
        cause = {"decline": Abort.DECLINED, "timeout": Abort.TIMEOUT, "conflict": Abort.CONFLICT}
        running = None if as_list or fault == "commit" else place
        recovery = batching.aborted(
            batch, cause.get(fault, Abort.ERROR), running, now, replay=replaying
        )
        replays.extendleft(reversed(recovery.replays))
        line.extendleft(reversed(recovery.returned))
        if fault == "conflict":
            scripts[batch[place]].popleft()
        if (culprit := recovery.at_fault) is not None:
            assert culprit == batch[place]
            attempts[culprit] += scripts[culprit].popleft() != "decline"
            if attempts[culprit] < ATTEMPTS:
                line.append(culprit)
    raise AssertionError("the messages never settled")


def take(line, limit):
    return [line.popleft() for _ in range(min(limit, len(line)))]


@settings(max_examples=500)
@given(
    scripts=st.lists(st.just([]) | st.lists(st.sampled_from(FAULTS), max_size=5), max_size=40),
    batch=st.integers(2, 50) | st.just("auto"),
    on_abort=st.sampled_from(["singles", "isolate"]),
    as_list=st.booleans(),
)
def test_any_batch_size_ends_as_one_by_one_does(scripts, batch, on_abort, as_list):
    committed, attempts = settle(scripts, Rules(batch, on_abort=on_abort), as_list)
    assert (committed, attempts) == settle(scripts, Rules(batch=1), as_list=False)
    for n, script in enumerate(scripts):
        own_failures = sum(fault not in ("decline", "conflict") for fault in script)
        assert attempts[n] == min(own_failures, ATTEMPTS)
        assert committed.count(n) == (own_failures < ATTEMPTS)


def grown_by_quick_messages(**options):
    batching = Batching(Rules("auto"), **options)
    for _ in range(20):
        batching.committed(batching.limit, handling=batching.limit * 1e-6, overhead=0.001)
    assert batching.limit == 10_000
    return batching


def test_one_failure_does_not_cost_a_large_auto_batch_thousands_of_singles():
    batching = grown_by_quick_messages()
    batching.aborted(range(10_000), Abort.ERROR, 5, now=0, replay=False)
    assert batching.singles_left == 33


def test_an_auto_batch_closes_in_time_when_its_messages_turn_slow():
    plan = grown_by_quick_messages(tightest_target=2).plan(now=0)
    calm = {"stopping": False, "overtaken": False, "writer_waiting": False}
    assert [plan.closes_early(after, **calm) for after in (0.19, 0.21)] == [None, Closed.TIME]


def test_one_of_the_singles_is_not_reported_as_a_full_batch():
    batching = Batching(Rules(batch=3))
    assert batching.plan(now=0).closed_at_end(3, **NOTHING_NEXT) is Closed.FULL
    batching.aborted("abc", Abort.ERROR, 1, now=0, replay=False)
    assert batching.plan(now=0).closed_at_end(1, **NOTHING_NEXT) is Closed.SINGLE
