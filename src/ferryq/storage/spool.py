"""Drafts collected in bounded memory, so that no transaction waits on a slow or failing source."""

from collections.abc import Iterable, Iterator
from typing import IO, Self

import msgspec

from ferryq.errors import Unavailable
from ferryq.model.limits import MIB
from ferryq.model.rows import Draft

CHUNK_DRAFTS = 5000
CHUNK_BYTES = 4 * MIB

_decode = msgspec.msgpack.Decoder(list[Draft]).decode


class Spool:
    """Gives its drafts in chunks, as often as it is iterated."""

    def __init__(self, drafts: Iterable[Draft]) -> None:
        self._file: IO[bytes] | None = None
        self._lengths: list[int] = []
        self._last: list[Draft] = []
        try:
            self._collect(drafts)
        except BaseException:
            self.__exit__()
            raise

    def _collect(self, drafts: Iterable[Draft]) -> None:
        chunk, size = self._last, 0
        for draft in drafts:
            if size >= CHUNK_BYTES or len(chunk) == CHUNK_DRAFTS:
                self._spill(chunk)
                chunk.clear()
                size = 0
            chunk.append(draft)
            size += len(draft.body) + len(draft.extras or b"")

    def _spill(self, chunk: list[Draft]) -> None:
        from tempfile import TemporaryFile

        try:
            self._file = self._file or TemporaryFile()  # noqa: SIM115
            self._lengths.append(self._file.write(msgspec.msgpack.encode(chunk)))
            self._file.flush()
        except OSError as error:
            raise Unavailable(
                f"cannot hold the messages in a temporary file ({error.strerror}); "
                "free some space, or set TMPDIR"
            ) from error

    def __len__(self) -> int:
        """Count the chunks."""
        return len(self._lengths) + bool(self._last)

    def __iter__(self) -> Iterator[list[Draft]]:
        if self._file:
            self._file.seek(0)
            for length in self._lengths:
                yield _decode(self._file.read(length))
        if self._last:
            yield self._last

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._file:
            self._file.close()
