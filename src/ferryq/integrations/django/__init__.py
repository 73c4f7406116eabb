"""Django: list this package in INSTALLED_APPS, and declare queues on its `app`."""

from ferryq.errors import needing_extra

with needing_extra("django"):
    import django  # noqa: F401

from ferryq.integrations.django.project import ProjectApp

app = ProjectApp()
"""The app on the project's default database."""

__all__ = ["app"]
