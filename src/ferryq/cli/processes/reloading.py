"""Noticing that the app's code or settings have been edited."""

import logging
import os
from collections.abc import Iterator
from pathlib import Path

from ferryq.errors import ConfigError

SETTLES_WITHIN_MS = 200


def watch_sources(directory: Path, config: Path | None) -> Iterator[str | None]:
    """Watch the Python and TOML files under a directory, from now on.

    Each item takes only a moment. It names a file that has changed since the last, if any has.
    """
    try:
        import watchfiles
    except ImportError:
        raise ConfigError("--reload needs watchfiles: pip install 'ferryq[reload]'") from None
    logging.getLogger("watchfiles").setLevel(logging.WARNING)
    # Python would take a file that is edited twice in one second for its cached self.
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
    is_source = watchfiles.PythonFilter(extra_extensions=[".toml"])
    # Given a filter, it would not return for as long as some other file kept changing.
    looks = watchfiles.watch(
        directory,
        *([config.absolute()] if config and config.exists() else []),
        watch_filter=None,
        debounce=SETTLES_WITHIN_MS,
        rust_timeout=1,
        yield_on_timeout=True,
        ignore_permission_denied=True,
    )
    next(looks)  # The first look begins the watch.
    return (next((path for how, path in look if is_source(how, path)), None) for look in looks)
