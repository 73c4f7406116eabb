"""A short run of the ledger, and proof that its audit can fail."""

import functools
import signal
from contextlib import suppress

import pytest

from ferryq.storage import settlement
from ferryq.worker.batch import Batch
from tests.chaos import harness
from tests.chaos.ledger import PRIORITIES, Settings


def test_kills_and_freezes_lose_nothing_and_double_nothing(database):
    result = harness.run(Settings(database, messages=6000, kills=20, freezes=1))

    assert not result.audit.findings, result
    assert result.audit.accepted >= 6000
    assert result.audit.dead >= 1
    assert result.kills["worker"] + result.kills["sender"] == 20


def freeze_one_worker_before_a_batch(marker, *, check_claims):
    run, acknowledge = Batch.run, settlement.acknowledge

    def freeze_then_run(batch):
        # Any other batch might make way for more urgent work once it is resumed.
        if batch.rows[0].priority == PRIORITIES - 1:
            with suppress(FileExistsError):
                marker.touch(exist_ok=False)
                signal.raise_signal(signal.SIGSTOP)
        run(batch)

    Batch.run = freeze_then_run
    if not check_claims:
        settlement.acknowledge = lambda *arguments: acknowledge(*arguments) or True


@pytest.mark.parametrize("check_claims", [True, False], ids=["intact", "broken"])
def test_the_audit_notices_a_broken_settlement_check(database, tmp_path, check_claims):
    sabotage = functools.partial(
        freeze_one_worker_before_a_batch, tmp_path / "frozen", check_claims=check_claims
    )
    result = harness.run(Settings(database, messages=300, kills=0, prepare_worker=sabotage))

    assert result.freezes == 1
    assert set(result.audit.findings) == (set() if check_claims else {"doubled", "wrong balance"})
