"""A Django task, which needs a module that a worker can import once Django is set up."""

from ferryq.integrations.django.api import base


@base.task
def echo(number):
    return number
