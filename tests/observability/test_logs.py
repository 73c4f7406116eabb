import asyncio
import json
import logging

import pytest
import sentry_sdk
from sentry_sdk.integrations.logging import LoggingIntegration

import ferryq
from ferryq.cli.logs import JsonFormatter
from ferryq.model.redaction import redacted
from ferryq.model.rows import Failure
from ferryq.model.states import State
from ferryq.worker.failures import Failed, Undeliverable
from ferryq.worker.message_log import BURST, PERIOD, FailureLog


def about_messages(caplog):
    return [record for record in caplog.records if hasattr(record, "queue")]


def divide(message, tx=None):
    1 / message.body


@pytest.mark.parametrize("form", ["handler", "transacted"])
def test_each_attempt_is_logged_with_its_message_and_real_exception(app, caplog, form):
    caplog.set_level(logging.DEBUG, "ferryq")
    mail = app.queue("mail", attempts=2, retry_delay=0)
    getattr(mail, form)(kind="ratio")(divide)
    mail.send(0, kind="ratio", id="bad")
    mail.send(1, kind="ratio", id="good")
    app.drain()

    lines = [json.loads(JsonFormatter().format(record)) for record in about_messages(caplog)]

    assert {(line["queue"], line["kind"]) for line in lines} == {("mail", "ratio")}
    assert sorted((line["id"], line["attempt"], line["level"]) for line in lines) == [
        ("bad", 1, "WARNING"),
        ("bad", 2, "ERROR"),
        ("good", 1, "DEBUG"),
    ]
    for line in (line for line in lines if line["id"] == "bad"):
        assert line["exception"] == mail.dead_letters()[0].traceback.rstrip()
        assert line["exception"].splitlines()[1].endswith("in divide")
        assert line["exception"].endswith("ZeroDivisionError: division by zero")


def test_a_flood_is_counted_and_hides_no_other_cause(shop, caplog):
    mail = shop.queue("mail", attempts=1)
    mail.handler()(divide)
    mail.send_many([0] * 300 + ["rare"])
    shop.drain()

    *logged, summary = about_messages(caplog)

    assert sorted(record.exc_info[0].__name__ for record in logged) == [
        "TypeError",
        *["ZeroDivisionError"] * BURST,
    ]
    assert summary.levelname == "ERROR"
    assert f"{300 - BURST} more dead letters were not logged (ZeroDivisionError" in summary.message


def test_a_lasting_flood_is_logged_again_in_each_period(shop, caplog):
    shop.queue("mail").send(1)
    [stored] = shop.store.queue("mail").browse(State.READY, 1)
    failure = Failure(stored.row, charged=True, delay=1, reason="no")
    log = FailureLog(None)
    for second in range(2 * int(PERIOD)):
        log.summarize(second)
        log.failed("mail", Failed(failure, Undeliverable("no")), second)

    assert [hasattr(it, "id") for it in caplog.records] == [True] * BURST + [False] + [True] * BURST


def test_an_expiry_is_logged_by_a_worker_of_another_queue(app, advance, caplog):
    app.queue("served").handler()(divide)
    app.queue("unserved").send(1, id="stale", ttl=10)
    advance(11)

    assert app.drain().dead == 0

    [record] = about_messages(caplog)
    assert (record.queue, record.id, record.levelname) == ("unserved", "stale", "ERROR")
    assert "expired" in record.message


@pytest.mark.parametrize(
    "text",
    [
        "cannot reach postgresql://app:{}@db:5432/shop today",
        "cannot reach redis://:{}@cache",
        "host=db password={} user=app",
        "host=db password='{}' user=app",
        "403 for url 'https://pay.example/v1?access_token={}&page=2'",
        "Endpoint=sb://bus/;SharedAccessKeyName=root;SharedAccessKey={};EntityPath=mail",
        "{{'user': 'app', 'Password': '{}'}}",
        '{{"api_key":"{}"}}',
        "Authorization: Bearer {}",
    ],
)
def test_a_credential_is_masked_and_nothing_else(text):
    assert redacted(text.format("s3cret/Xy+abcdef=")) == text.format("***")


@pytest.mark.parametrize(
    "text",
    [
        "GET https://shop.example:8443/users/ada@example.com",
        "GET http://[::1]:80/ada@example.com, or http://shop:80?to=ada@example.com",
        '{"url":"http://shop:80","to":"ada@example.com"}',
        'password authentication failed for user "app"',
        "max_tokens=4096, and token==other",
    ],
)
def test_text_that_only_looks_like_a_credential_is_kept(text):
    assert redacted(text) == text


@pytest.fixture(params=[None, logging.ERROR], ids=["alone", "beside events from logs"])
def events(request):
    """The events that Sentry would have sent."""
    sent = []

    class Local(sentry_sdk.Transport):
        def capture_envelope(self, envelope):
            if event := envelope.get_event():
                sent.append(event)

    with sentry_sdk.isolation_scope():
        sentry_sdk.init(
            "http://key@127.0.0.1/1",
            transport=Local,
            default_integrations=False,
            integrations=[LoggingIntegration(event_level=request.param)],
        )
        sentry_sdk.set_tag("region", "north")
        yield sent
        sentry_sdk.get_client().close()
        sentry_sdk.Scope.get_global_scope().set_client(None)


@pytest.mark.parametrize("form", ["plain", "async", "transacted"])
def test_sentry_gets_each_dead_letter_in_the_scope_of_its_message(shop, events, form):
    def handle(message, tx=None):
        sentry_sdk.set_tag(f"saw {message.id}", "yes")
        sentry_sdk.add_breadcrumb(message=message.id)
        divide(message)

    async def handle_later(message):
        await asyncio.sleep(0)
        handle(message)

    mail = shop.queue("mail", attempts=2, retry_delay=0)
    register = mail.transacted if form == "transacted" else mail.handler
    register(kind="ratio")(handle_later if form == "async" else handle)
    for id, body in {"a": 1, "b": 0, "c": 1, "d": 0}.items():
        mail.send(body, id=id, kind="ratio")
    shop.drain()

    assert sorted(event["tags"]["ferryq.id"] for event in events) == ["b", "d"]
    for event in events:
        id = event["tags"]["ferryq.id"]
        assert {name: str(value) for name, value in event["tags"].items()} == {
            "region": "north",
            f"saw {id}": "yes",
            "ferryq.queue": "mail",
            "ferryq.id": id,
            "ferryq.kind": "ratio",
            "ferryq.attempt": "2",
        }
        assert [crumb["message"] for crumb in event["breadcrumbs"]["values"]] == [id]
        assert event["exception"]["values"][-1]["type"] == "ZeroDivisionError"


def test_sentry_gets_a_dead_letter_that_no_handler_ran(shop, events):
    @shop.queue("mail").handler()
    def count(message: ferryq.Message[int]): ...

    shop.queue("mail").send("seven", id="wrong")
    shop.drain()

    [event] = events
    assert event["tags"]["ferryq.id"] == "wrong"
    assert event["exception"]["values"][-1]["type"] == "ValidationError"


def test_a_password_in_an_exception_is_neither_stored_nor_logged_nor_sent(shop, events, caplog):
    mail = shop.queue("mail", attempts=2, retry_delay=0)

    @mail.handler()
    def connect(message):
        try:
            raise OSError(f"cannot reach amqp://app:{message.body}@broker/")
        except OSError as error:
            raise RuntimeError(f"password={message.body}") from error

    mail.send("p@ss-word")
    shop.drain()

    [letter], [event] = mail.dead_letters(), events
    logged = [JsonFormatter().format(record) for record in about_messages(caplog)]
    sent = str([raised["value"] for raised in event["exception"]["values"]])
    assert letter.reason == "RuntimeError: password=***"
    assert [record.exc_info for record in about_messages(caplog)] == [None, None]
    for text in (letter.traceback, caplog.text, sent, *logged):
        assert "amqp://app:***@broker/" in text
        assert "ss-word" not in text
