"""Tests that need a program from outside Python."""

import os

import pytest


def require(found, how_to_install):
    """Skip when a program is missing; in CI, where a skip would hide a gap, fail."""
    if not found:
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(how_to_install)
