"""SQLite by default. For PostgreSQL set PGDATABASE, and libpq's other PG variables as needed."""

import os

INSTALLED_APPS = ["ferryq.integrations.django", "shop"]
TASKS = {
    "default": {
        "BACKEND": "ferryq.integrations.django.tasks.Backend",
        "QUEUES": ["default", "mail"],
    }
}

if name := os.environ.get("PGDATABASE"):
    DATABASES = {"default": {"ENGINE": "django.db.backends.postgresql", "NAME": name}}
else:
    DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "shop.db"}}

DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
EMAIL_BACKEND = "django.core.mail.backends.console.EmailBackend"
