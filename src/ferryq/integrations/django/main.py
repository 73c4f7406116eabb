"""For `ferryq worker ferryq.integrations.django.main`: the project's app, with Django set up."""

import django
from django.utils.module_loading import autodiscover_modules

from ferryq.integrations.django import app

django.setup()
autodiscover_modules("tasks")

__all__ = ["app"]
