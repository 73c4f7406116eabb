from django.core import mail
from django.db import transaction
from django.test import TransactionTestCase

from ferryq.integrations.django import app
from ferryq.testing import Sandbox
from shop.models import Sale
from shop.tasks import orders


class OrderTests(TransactionTestCase):
    def test_an_order_is_recorded_and_gets_a_receipt(self):
        sandbox = self.enterContext(Sandbox(app))
        with transaction.atomic():
            orders.send({"item": "tea"})

        sandbox.drain()

        assert Sale.objects.get().item == "tea"
        assert [message.body for message in mail.outbox] == ["tea"]
