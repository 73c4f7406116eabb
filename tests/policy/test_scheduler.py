"""The scheduler, driven by events and a clock that only the test moves."""

import random
from collections import Counter
from functools import partial
from math import inf

import pytest

from ferryq.model.places import Limits
from ferryq.model.priority import ALL, BANDS
from ferryq.policy.batching import Abort, Rules
from ferryq.policy.scheduler import commands, suspects
from tests.policy.simulation import Simulation, lists, mixed, plain, pool, transacted


def kinds_of(issued):
    return [type(command) for command in issued]


def test_an_idle_worker_claims_a_notified_message_without_peeking_first():
    worker = Simulation([plain()])
    assert worker.tick() == []
    sent = worker.send()
    assert kinds_of(worker.tick()) == [commands.Reserve, commands.Claim, commands.Start]
    assert worker.running[0].rows == sent


def test_a_pool_starts_no_more_than_its_size():
    queue = plain()
    worker = Simulation([queue], [pool(queue, size=3)])
    worker.send(amount=10)
    worker.tick()
    worker.advance(60)
    worker.tick()
    assert len(worker.running) == 3


@pytest.mark.parametrize(("waited", "size"), [(10, 2), (60, 12)])
def test_a_target_at_risk_takes_a_pool_straight_to_its_maximum(waited, size):
    queue = plain(targets={"normal": 100})
    worker = Simulation([queue], [pool(queue, size=(1, 12))])
    worker.send(amount=3)
    worker.advance(waited)
    worker.tick()
    worker.advance(0.6)
    worker.tick()
    assert worker.scheduler.pools["default"].size == size


@pytest.mark.parametrize("single_writer", [False, True])
def test_urgent_work_stops_a_batch_and_goes_ahead_of_what_it_had_not_started(single_writer):
    worker = Simulation([transacted(rules=Rules(batch=10))], single_writer=single_writer)
    low = worker.send(amount=10, priority=-10)
    worker.tick()
    [slot] = worker.running
    assert not slot.buffer.is_below(low[3], slot.buffer.barrier)
    urgent = worker.send(priority=10)
    assert slot.buffer.is_below(low[3], slot.buffer.barrier)
    worker.finish(slot, handled=3)
    assert commands.Release not in kinds_of(worker.tick())
    assert worker.running[0].rows == urgent + low[3:]


def test_urgent_work_that_only_a_claims_own_peek_finds_goes_ahead_of_what_is_in_hand():
    worker = Simulation([transacted(rules=Rules(batch=10))])
    low = worker.send(amount=20, priority=-10)
    worker.tick()
    worker.finish(worker.running[0], handled=3, seconds=1)
    urgent = worker.send(priority=10, notifies=False)
    worker.advance(0.1)
    worker.tick()
    assert worker.running[0].rows[0] == urgent[0]
    worker.run_to_the_end()
    assert worker.handled == low[:3] + urgent + low[3:]


def test_work_that_is_no_more_urgent_stops_no_batch():
    worker = Simulation([transacted(rules=Rules(batch=10))])
    rows = worker.send(amount=10)
    worker.tick()
    worker.send()
    worker.send(priority=-1)
    [slot] = worker.running
    assert not slot.buffer.is_below(rows[1], slot.buffer.barrier)


def test_claimed_rows_that_do_not_start_go_back():
    worker = Simulation([plain()])
    worker.send(amount=500)
    while len(worker.claimed) < 5:
        worker.tick()
        worker.finish(worker.running[0], seconds=0.0001)
    worker.tick()
    worker.advance(1)
    worker.tick()
    assert len(worker.claimed) == len(worker.running) == 1


def ticks_within(worker, seconds):
    """Tick whenever the scheduler asks to, and count how often that is."""
    end = worker.now + seconds
    for ticks in range(1000):
        worker.tick()
        if worker.scheduler.clock.wake_at > end:
            return ticks
        worker.advance(max(0, worker.scheduler.clock.wake_at - worker.now))
    raise AssertionError("the scheduler never rests")


def test_a_row_that_somebody_has_locked_is_not_claimed_again_and_again():
    worker = Simulation([plain()], [pool(plain(), size=4)])
    worker.locked = worker.send()
    [free] = worker.send()
    assert ticks_within(worker, 1) < 10
    assert list(worker.claimed) == [free.seq]


def test_urgent_work_claimed_behind_a_batch_that_hangs_goes_back():
    worker = Simulation([transacted(rules=Rules(batch=10))])
    worker.send(amount=500, priority=-10)
    while len(worker.handled) < 100:
        worker.tick()
        worker.finish(worker.running[0], seconds=0.0001)
    worker.tick()
    [urgent] = worker.send(priority=10)
    worker.tick()
    assert urgent.seq in worker.claimed
    ticks_within(worker, 0.3)
    assert list(worker.claimed.values()) == worker.running[0].rows


def test_a_pause_recalls_the_running_batch_and_nothing_starts_until_it_is_lifted():
    worker = Simulation([transacted()])
    worker.send(amount=10)
    worker.tick()
    worker.scheduler.set_paused("orders", ALL)
    [slot] = worker.running
    assert slot.recalled
    worker.finish(slot, handled=2)
    worker.run_to_the_end()
    assert (len(worker.handled), worker.claimed) == (2, {})
    worker.scheduler.set_paused("orders", frozenset())
    worker.run_to_the_end()
    assert len(worker.handled) == 10


def test_a_suspended_queue_holds_up_no_other_and_then_goes_on():
    first, second = plain("first"), plain("second")
    worker = Simulation([first, second], [pool(first, second, strict=True)])
    worker.scheduler.suspend("first", 5)
    sent = worker.send("first") + worker.send("second")
    worker.run_to_the_end()
    assert (worker.handled, worker.now) == (sent[::-1], pytest.approx(5, abs=0.01))


@pytest.mark.parametrize("on_abort", ["singles", "isolate"])
def test_a_message_that_fails_behind_others_is_tried_without_them_before_it_dies(on_abort):
    worker = Simulation([transacted(rules=Rules(on_abort=on_abort))])
    sent = worker.send(amount=5)
    worker.tick()
    worker.roll_back(worker.running[0], Abort.ERROR, running=2, fatal=True)
    worker.tick()
    while worker.running[0].rows[0] is not sent[2]:
        worker.finish(worker.running[0])
        worker.tick()
    assert (worker.handled, worker.dead) == (sent[:2], [])
    worker.roll_back(worker.running[0], Abort.ERROR, running=0, fatal=True)
    worker.run_to_the_end()
    assert (worker.handled, worker.dead) == (sent[:2] + sent[3:], [sent[2]])


def test_only_the_sender_of_a_failed_pipelined_write_runs_again_unpipelined():
    worker = Simulation([transacted()])
    sent = worker.send(amount=5)
    worker.tick()
    worker.roll_back(worker.running[0], Abort.PIPELINED_WRITE, running=2)
    worker.run_to_the_end()
    slots = [command.slot for command in worker.log if isinstance(command, commands.Start)]
    assert [(slot.rows, slot.batch.pipelined) for slot in slots[1:]] == [
        (sent[:2], True),
        (sent[2:3], False),
        (sent[3:], True),
    ]


def test_the_least_urgent_handler_is_asked_to_pause_first_and_any_other_after_a_second():
    queue = plain()
    worker = Simulation([queue], [pool(queue, size=2)])
    worker.send(priority=5)
    worker.send(priority=-5)
    worker.tick()
    higher, lower = worker.running
    urgent = worker.send(priority=50)
    worker.tick()
    assert (higher.preempt_below > 5, lower.preempt_below > -5) == (False, True)
    worker.advance(1)
    worker.tick()
    assert higher.preempt_below > 5
    worker.scheduler.paused(higher)
    worker.tick()
    assert worker.running[-1].rows == urgent
    worker.finish(worker.running[-1])
    assert commands.Resume("orders", higher) in worker.tick()


def test_slow_peeks_are_spaced_out_only_once_they_have_cost_a_lot():
    def peeks_in_ten_seconds(seconds):
        worker = Simulation([plain()])
        worker.send(amount=2000)
        for step in range(1000):
            worker.peek_seconds = seconds if step > 10 else 0.0001
            worker.advance(0.01)
            worker.tick()
            worker.finish(worker.running[0], seconds=0.01)
        return kinds_of(worker.log).count(commands.Peek)

    assert peeks_in_ten_seconds(0.005) == peeks_in_ten_seconds(0.0001) > 100
    assert peeks_in_ten_seconds(0.1) < 12


# Suspects


def with_a_suspect(crashes):
    jobs, prices = plain("jobs"), plain("prices")
    worker = Simulation([jobs, prices], [pool(jobs, prices, size=4)])
    return worker, lambda: worker.send("jobs", crashes=crashes)[0]


def started(worker):
    worker.tick()
    worker.tick()
    return [slot.rows[0] for slot in worker.running]


def test_a_suspect_is_tried_alone_but_holds_up_other_work_only_briefly():
    worker, send_suspect = with_a_suspect(crashes=2)
    suspect = send_suspect()
    assert (started(worker), suspect.crashes) == ([suspect], -2)
    [other] = worker.send("prices")
    assert started(worker) == [suspect]
    worker.advance(suspects.LONGEST_HOLD)
    assert (started(worker), suspect.crashes) == ([suspect, other], 2)


@pytest.mark.parametrize(("crashes", "marked"), [(2, 2), (5, -5)])
def test_beside_a_long_job_a_suspect_runs_and_is_charged_only_after_many_crashes(crashes, marked):
    worker, send_suspect = with_a_suspect(crashes)
    [long_job] = worker.send("prices")
    worker.tick()
    suspect = send_suspect()
    assert started(worker) == [long_job]
    worker.advance(suspects.LONGEST_HOLD)
    assert (started(worker), suspect.crashes) == ([long_job, suspect], marked)


# Lists and limits


def test_halving_finds_a_lists_bad_message_in_a_few_calls():
    worker = Simulation([plain(**lists(64))])
    bad, sizes = worker.send(amount=64)[40], []
    while worker.tick() and worker.running:
        [slot] = worker.running
        sizes.append(len(slot.rows))
        worker.fail_list(slot) if bad in slot.rows else worker.finish(slot)
    assert sorted(sizes) == [1, 1, 2, 2, 4, 4, 8, 8, 16, 16, 32, 32, 64]
    assert (worker.dead, len(worker.handled)) == ([bad], 63)


def test_urgent_work_takes_the_place_of_a_batch_after_its_current_message():
    queue = transacted(rules=Rules(concurrent=True), limited=True)
    worker = Simulation([queue], [pool(queue, size=4)], Limits(max_running=1))
    worker.send(amount=300)
    worker.tick()
    [slot], [urgent] = worker.running, worker.send(priority=10)
    worker.tick()
    assert worker.running == [slot]
    assert slot.buffer.is_below(slot.rows[1], slot.buffer.barrier)
    worker.finish(slot, handled=1)
    worker.tick()
    assert [each.rows[0] for each in worker.running] == [urgent]


def test_a_place_whose_handler_turns_slow_gives_up_the_rest_of_its_messages():
    queue = plain(limited=True)
    worker = Simulation([queue], [pool(queue, size=2)], Limits(max_running=2))
    worker.send(amount=1000)
    while worker.tick() and not worker.running[-1].buffer:
        worker.finish(worker.running[0], seconds=0.0001)
    slow = worker.running[-1]
    assert slow.buffer
    worker.advance(1)
    worker.tick()
    assert not slow.buffer


# A claim that travels with a commit


def carrying(amount):
    worker = Simulation([transacted(rules=Rules(batch=5), claims_with_commits=True)])
    sent = worker.send(amount=amount)
    worker.tick()
    return worker, sent


def test_behind_a_backlog_only_the_first_claim_is_the_loops_own():
    worker, sent = carrying(50)
    while worker.running:
        worker.carry_claim(worker.running[0])
        worker.finish(worker.running[0], seconds=0.1)
        worker.tick()
    assert worker.handled == sent
    assert kinds_of(worker.log).count(commands.Claim) == 1


def test_a_message_that_is_sent_while_the_last_claim_travels_is_not_missed():
    worker, sent = carrying(7)
    worker.carry_claim(worker.running[0])
    sent += worker.send()
    worker.advance(1)
    assert commands.Peek in kinds_of(worker.tick())
    worker.run_to_the_end()
    assert worker.handled == sent


def test_what_a_travelling_claim_brings_after_a_pause_goes_back():
    worker, sent = carrying(20)
    worker.carry_claim(worker.running[0])
    worker.scheduler.set_paused("orders", ALL)
    worker.run_to_the_end()
    assert (worker.handled, worker.claimed) == (sent[:5], {})


def test_messages_keep_their_order_whatever_passes_a_travelling_claim():
    for seed in range(200):
        chance = random.Random(seed)
        worker, sent = carrying(100)
        for _ in range(100):
            happenings = [partial(worker.advance, chance.choice([0.001, 0.001, 0.3])), worker.tick]
            for slot in worker.running:
                happenings += [partial(worker.carry_claim, slot), partial(worker.go_on, slot)]
                happenings += [partial(worker.finish, slot, chance.choice([None, None, 1]), 1e-5)]
            chance.choice(happenings)()
        worker.run_to_the_end()
        assert worker.handled == sent, f"seed {seed}"


# Whatever happens


def any_worker(chance):
    single_writer = chance.random() < 0.5

    def any_queue(name):
        options = {
            "aging": chance.choice([None, None, 0.01]),
            "rate_limited": chance.random() < 0.15,
            "limited": chance.random() < 0.4,
            "claims_with_commits": not single_writer,
        }
        rules = Rules(
            batch=chance.choice([1, 3, 20, "auto"]),
            concurrent=chance.random() < 0.4,
            on_abort=chance.choice(["singles", "isolate"]),
        )
        make = chance.choice([plain, transacted, mixed])
        if make is not transacted and chance.random() < 0.4:
            kinds = ["mail"] if make is mixed else chance.choice([["mail"], ["mail", "write"]])
            options |= lists(chance.choice([1, 4, 20]), chance.choice([0, 0.01, 2]), kinds)
            options["rate_counts_calls"] = options.pop("rate_limited")
        return plain(name, **options) if make is plain else make(name, rules, **options)

    def any_pool(name, priorities):
        order = chance.choice(
            [
                {},
                {"strict": True},
                {"band_weights": {"high": 3}},
                {"queue_weights": {"a": 3}, "strict": True},
            ]
        )
        size = chance.choice([1, 2, 5, (0, 3)])
        return pool(*queues, name=name, size=size, priorities=priorities, **order)

    queues = [any_queue(name) for name in "abc"[: chance.randint(1, 3)]]
    split = chance.choice([[ALL], [ALL, ALL], [BANDS["high"], ALL - BANDS["high"]]])
    pools = [any_pool(str(number), priorities) for number, priorities in enumerate(split)]
    limits = Limits(chance.choice([None, 1, 2, 3]), chance.choice([None, 1, 2]))
    return Simulation(queues, pools, limits, single_writer=single_writer)


def anything_happens(worker, chance):
    """Gives the messages that were sent."""
    queue, roll = chance.choice(list(worker.queues)), chance.random()
    slot = chance.choice([slot for slot in worker.running if not slot.paused] or [None])
    if roll < 0.25:
        return worker.send(
            queue,
            amount=chance.choice([1, 1, 4, 30]),
            priority=chance.choice([-10, 0, 0, 10, 50]),
            tenant=chance.choice(["", "", "", "north", "south"]),
            kind=chance.choice(["write", "mail"]),
            crashes=chance.choice([0] * 30 + [1, 2, 5]),
        )
    if roll < 0.35:
        worker.advance(chance.choice([0.001, 0.02, 0.3, 3]))
    elif roll < 0.38:
        worker.scheduler.set_paused(queue, chance.choice([frozenset(), BANDS["low"], ALL]))
    elif roll < 0.39:
        worker.scheduler.recall()
    elif roll < 0.40:
        worker.scheduler.suspend(queue, 0.1)
    elif slot and slot.batch and roll < 0.47:
        worker.carry_claim(slot)
    elif slot and slot.batch and roll < 0.57:
        running = chance.choice([None, chance.randrange(len(slot.rows))])
        worker.roll_back(slot, chance.choice(list(Abort)), running, fatal=chance.random() < 0.3)
    elif slot and not slot.batch and slot.buffer.is_below(slot.rows[0], slot.preempt_below):
        worker.scheduler.paused(slot)
    elif slot and worker.queues[slot.queue].list_rules(slot.rows[0]) and roll < 0.6:
        worker.fail_list(slot)
    elif slot and roll < 0.7:
        worker.go_on(slot)
    elif slot:
        handled = chance.choice([None, None, chance.randrange(len(slot.rows))])
        worker.finish(slot, handled, seconds=chance.choice([0.00001, 0.001, 0.2]))
    return []


def check_limits(worker):
    working = [slot for slot in worker.running if not slot.paused]
    for name, used in Counter(slot.pool for slot in working).items():
        assert used <= worker.scheduler.pools[name].plan.concurrency.most
    batches = Counter((slot.pool, slot.queue) for slot in working if slot.batch)
    assert batches.total() <= 1 or not worker.scheduler.write_lock.exclusive
    assert all(n == 1 or worker.queues[name].rules.concurrent for (_, name), n in batches.items())
    limited = [slot for slot in worker.running if worker.queues[slot.queue].limited]
    by_queue = Counter(slot.queue for slot in limited)
    assert max(by_queue.values(), default=0) <= (worker.limits.max_running or inf)
    tenants = [{(slot.queue, row.tenant) for row in slot.rows if row.tenant} for slot in limited]
    by_tenant = Counter(tenant for each in tenants for tenant in each)
    assert max(by_tenant.values(), default=0) <= (worker.limits.max_running_per_tenant or inf)
    for slot in worker.running:
        if rules := worker.queues[slot.queue].list_rules(slot.rows[0]):
            assert len(slot.rows) <= rules.size
            assert all(worker.queues[slot.queue].list_rules(row) is rules for row in slot.rows)
    rows = [row.seq for slot in worker.running for row in slot.rows]
    assert len(rows) == len(set(rows))
    assert set(rows) <= worker.claimed.keys()


@pytest.mark.parametrize("first_seed", range(0, 400, 100))
def test_it_never_overfills_a_pool_or_a_limit_strands_work_or_stops_making_progress(first_seed):
    for seed in range(first_seed, first_seed + 100):
        chance = random.Random(seed)
        worker, sent = any_worker(chance), []
        for _ in range(120):
            sent += anything_happens(worker, chance)
            if chance.random() < 0.8:
                worker.tick(fails=lambda command, chance=chance: chance.random() < 0.03)
                check_limits(worker)
        for queue in worker.queues:
            worker.scheduler.set_paused(queue, frozenset())
        worker.run_to_the_end()
        ended = sorted(row.seq for row in worker.handled + worker.dead)
        assert ended == [row.seq for row in sent], f"seed {seed}"
