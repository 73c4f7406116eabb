"""How stored messages are shown."""

import json
from datetime import datetime
from typing import Annotated, Any

import typer

from ferryq.cli.terminal import print_table, say
from ferryq.model.causes import Cause
from ferryq.model.jobs import JobStatus
from ferryq.model.letters import Letter
from ferryq.monitoring import wording

PREVIEW = 80
JSON_FIELDS = ("progress", "body", "result")
"""The fields that hold the user's own values, which are JSON unless they are raw bytes."""

LimitOption = Annotated[
    int, typer.Option("--limit", "-n", min=1, max=10**9, metavar="N", help="The most to show.")
]


def as_data(letter: Letter | JobStatus) -> dict[str, Any]:
    """Return a message for `--json`, marking each raw value, which becomes base64 there."""
    data = vars(letter) | ({"body_encoding": "json"} if isinstance(letter, Letter) else {})
    raw = [name for name in JSON_FIELDS if isinstance(data.get(name), bytes)]
    return data | {f"{name}_encoding": "base64" for name in raw}


def print_letters(letters: list[Letter]) -> None:
    """Print a table with a row for each message."""
    reasons = any(letter.reason for letter in letters)
    print_table(
        ["id", "priority", "kind", "attempts", "since", *["reason"] * reasons, "body"],
        (
            [
                letter.id,
                wording.priority(letter.priority),
                letter.kind,
                letter.attempt,
                _text(letter.since),
                *[_preview(letter.reason or "-")] * reasons,
                _preview(_json(letter.body)),
            ]
            for letter in letters
        ),
    )


def print_causes(causes: list[Cause]) -> None:
    """Print a table with a row for each cause of dead letters."""
    print_table(
        ["dead", "first", "last", "cause"],
        ([it.count, _exact(it.first), _exact(it.last), it.cause] for it in causes),
    )


def _exact(time: datetime) -> str:
    """Keep every digit, so that as `--until` it takes in all that were counted."""
    return time.astimezone().isoformat(" ", "microseconds")


def print_letter(letter: Letter | JobStatus) -> None:
    """Print one message in full, with its traceback."""
    for name, value in vars(letter).items():
        if name in JSON_FIELDS and value is not None:
            say(f"{name:<11} {_json(value)}")
        elif name != "traceback" and value not in (None, {}):
            say(f"{name:<11} {wording.priority(value) if name == 'priority' else _text(value)}")
    if letter.traceback:
        say("", *letter.traceback.rstrip().split("\n"))


def _json(value: object) -> str:
    return repr(value) if isinstance(value, bytes) else json.dumps(value, ensure_ascii=False)


def _text(value: object) -> str:
    if isinstance(value, datetime):
        return value.astimezone().isoformat(" ", "seconds")
    return _json(value) if isinstance(value, dict) else str(value)


def _preview(text: str) -> str:
    return text if len(text) <= PREVIEW else f"{text[: PREVIEW - 3]}..."
