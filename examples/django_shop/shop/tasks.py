from django.core.mail import send_mail

from ferryq.integrations.django import app
from shop.models import Sale

try:
    from django.tasks import task
except ImportError:  # before Django 6
    from django_tasks import task

orders = app.queue("orders")


@task(queue_name="mail", priority=10)
def send_receipt(item):
    return send_mail("Your receipt", item, "shop@example.com", ["buyer@example.com"])


@orders.transacted(batch=100)
def record(message, tx):
    sale = Sale.objects.create(item=message.body["item"])
    send_receipt.enqueue(sale.item)
