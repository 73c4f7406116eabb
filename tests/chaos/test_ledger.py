"""A short run of the ledger, and proof that its audit can fail."""

from tests.chaos import harness
from tests.chaos.ledger import Settings


def test_kills_and_freezes_lose_nothing_and_double_nothing(database):
    result = harness.run(Settings(database, messages=4000, kills=16, freezes=1))

    assert not result.audit.findings, result
    assert result.audit.accepted >= 4000
    assert result.audit.dead >= 1
    assert result.kills["worker"] + result.kills["sender"] == 16


def deliver_the_first_transfer_twice(app):
    @app.around_handler
    def send_again(messages):
        for message in messages:
            if message.queue == "transfers" and message.body[0] == 0:
                app.queue("transfers").send(message.body, id="again")
        yield


def test_the_audit_notices_a_transfer_that_is_handled_twice(database):
    settings = Settings(
        database, messages=200, kills=0, extend_app=deliver_the_first_transfer_twice
    )
    findings = harness.run(settings).audit.findings
    assert (set(findings), findings["doubled"]) == ({"doubled", "wrong balance"}, [0])
