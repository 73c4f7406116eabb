from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from ferryq.policy.scaling import Demand, Scaler

IDLE = Demand(busy=0, waited=None)


def test_it_grows_while_work_waits_and_returns_to_zero_after_a_quiet_spell():
    scaler = Scaler(0, 10, step=1, quiet=5)
    growing = [scaler.resize(Demand(scaler.size, waited=now), now) for now in range(6)]
    assert growing == [1, 2, 4, 8, 10, 10]
    assert [scaler.resize(IDLE, now) for now in range(6, 11)] == [10, 10, 10, 10, 0]


def test_it_does_not_grow_for_a_short_wait_or_while_a_slot_is_free():
    scaler = Scaler(2, 10, step=1)
    assert scaler.resize(Demand(busy=2, waited=0.5), now=0) == 2
    assert scaler.resize(Demand(busy=1, waited=60), now=1) == 2


def test_a_target_at_risk_takes_it_to_the_maximum():
    scaler = Scaler(1, 50, step=100)
    assert scaler.resize(Demand(1, waited=4, target=10), now=4) == 1
    assert scaler.resize(Demand(1, waited=5, target=10), now=5) == 50


def test_bursts_do_not_make_it_flap():
    scaler = Scaler(0, 8, step=1, quiet=5)
    sizes = [scaler.resize(IDLE if now % 3 else Demand(scaler.size, 1), now) for now in range(60)]
    assert all(before <= after for before, after in pairwise(sizes))


@given(st.lists(st.builds(Demand, st.integers(0, 20), st.none() | st.floats(0, 100))))
def test_it_stays_within_its_bounds(demands):
    scaler = Scaler(2, 7)
    assert all(2 <= scaler.resize(demand, now) <= 7 for now, demand in enumerate(demands))
