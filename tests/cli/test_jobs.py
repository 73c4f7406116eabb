import pytest


def test_job_shows_a_message_and_cancel_stops_it(command, app):
    reports = app.queue("reports")

    @reports.task()
    def render(title: str) -> str:
        return title.upper()

    done = render.enqueue("tea \x1b[2J")
    app.drain()
    waiting = render.using(delay="1h").enqueue("later")

    shown = command("job", "reports", done.id)
    assert "state       done" in shown
    assert "TEA" in shown
    assert "\x1b" not in shown
    assert command("cancel", "reports", waiting.id) == f"Cancelled {waiting.id}.\n"
    status = command.json("job", "reports", waiting.id)
    assert (status["state"], status["kind"]) == ("cancelled", "render")
    assert "already done" in command.error("cancel", "reports", done.id)
    assert "no job 'nothing'" in command.error("job", "reports", "nothing")


@pytest.mark.parametrize("database", ["sqlite"], indirect=True)
def test_job_and_find_both_mark_a_raw_result(command, app):
    scans = app.queue("scans", keep_results="1h")
    scans.handler()(lambda message: b"\xff")
    id = scans.send(1)
    app.drain()

    status = command.json("job", "scans", id)
    assert (status["result"], status["result_encoding"]) == ("/w==", "base64")
    assert command.json("find", id) == [status | {"queue": "scans"}]
