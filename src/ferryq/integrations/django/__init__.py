"""Django: list this package in INSTALLED_APPS, and declare queues on its `app`."""

from ferryq import hooks

try:
    import django  # noqa: F401
except ImportError:
    raise hooks.missing("django") from None

from ferryq.integrations.django.project import ProjectApp

app = ProjectApp()
"""The app on the project's default database."""

__all__ = ["app"]
