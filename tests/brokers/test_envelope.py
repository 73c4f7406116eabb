import pytest

from ferryq.brokers.envelope import from_other_producer

BOM = "\ufeff".encode()


@pytest.mark.parametrize(
    ("content_type", "body", "as_json"),
    [
        ("text/plain", b"12e5", b'"12e5"'),
        ("Text/Plain; charset=utf-8", BOM + b"null", b'"null"'),
        ("text/json", b"12e5", b"12e5"),
        (None, b"12e5", b"12e5"),
        ("application/json", BOM + b'{"a":1}', b'{"a":1}'),
        (None, BOM + b"[1]", b"[1]"),
        ("application/octet-stream; x=y", BOM + b"1", None),
        ("text/plain", BOM + b"\xff", None),
    ],
)
def test_another_producers_body_is_read_by_its_content_type(content_type, body, as_json):
    envelope = from_other_producer(
        {}, body, token="token", id=None, kind=None, content_type=content_type, sent_at=0
    )
    assert (envelope.body, envelope.is_json) == (as_json or body, as_json is not None)
