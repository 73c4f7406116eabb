"""Django's tasks interface: its own from Django 6, and the django-tasks package before that."""

from typing import TYPE_CHECKING

import django

if TYPE_CHECKING or django.VERSION >= (6,):
    from django.tasks import base, exceptions, signals, task_backends
    from django.tasks.backends.base import BaseTaskBackend
    from django.utils.json import normalize_json
else:
    try:
        from django_tasks import base, exceptions, signals, task_backends
        from django_tasks.backends.base import BaseTaskBackend
        from django_tasks.utils import normalize_json
    except ImportError:
        # From Python 3.12 the extra counts on Django 6, so installing it again would not help.
        raise ImportError("before Django 6, tasks need: pip install django-tasks") from None

__all__ = ["BaseTaskBackend", "base", "exceptions", "normalize_json", "signals", "task_backends"]
