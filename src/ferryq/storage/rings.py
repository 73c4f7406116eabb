"""Wake-ups between processes. They are hints: losing one delays work, but never loses it."""

from typing import Literal, NamedTuple, Protocol

import msgspec


class Ring(NamedTuple):
    """Messages are newly ready, handed back, or waiting for a time or a turn; or other news."""

    about: Literal["ready", "returned", "waiting", "declarations", "reply"]
    name: str = ""
    priority: int = 0

    def encode(self) -> bytes:
        return msgspec.json.encode(tuple(self))

    @staticmethod
    def decode(payloads: list[bytes]) -> list["Ring"]:
        """Each distinct ring once. Anyone can write to a channel, so the rest is ignored."""
        rings = []
        for payload in dict.fromkeys(payloads):
            try:
                rings.append(_decode(payload))
            except msgspec.DecodeError:
                continue
        return rings


_decode = msgspec.json.Decoder(Ring).decode


class Bell(Protocol):
    def filenos(self) -> list[int]:
        """Descriptors that become readable when there may be something to hear."""

    def patience(self) -> float:
        """How long to wait on them before calling `hear` anyway."""

    def hear(self) -> list[Ring]:
        """What has rung since the last call. It never blocks; one thread calls at a time."""

    def close(self) -> None: ...
