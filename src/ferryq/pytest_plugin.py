"""The `ferryq_sandbox` fixture. Installing Ferryq makes pytest load this."""

import os
import pkgutil
from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

from ferryq.app import App

if TYPE_CHECKING:
    from ferryq.testing import Sandbox


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini("ferryq_app", "the ferryq.App for the ferryq_sandbox fixture, as MODULE:APP")


@pytest.fixture
def ferryq_app(pytestconfig: pytest.Config) -> App:
    """The app under test. Name it in the `ferryq_app` setting, or override this fixture."""
    name = pytestconfig.getini("ferryq_app")
    app = pkgutil.resolve_name(name) if name else None
    if not isinstance(app, App):
        advice = "set ferryq_app = MODULE:APP in pytest's settings, or define a ferryq_app fixture"
        pytest.fail(f"ferryq_sandbox needs your ferryq.App: {advice}", pytrace=False)
    return app


@pytest.fixture
def ferryq_sandbox(ferryq_app: App) -> Iterator["Sandbox"]:
    """The app on a scratch database: SQLite, or a new one on the FERRYQ_TEST_SERVER."""
    from ferryq.testing import Sandbox

    with Sandbox(ferryq_app, os.environ.get("FERRYQ_TEST_SERVER")) as sandbox:
        yield sandbox
