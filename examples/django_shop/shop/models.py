from django.db import models


class Sale(models.Model):
    item = models.TextField(unique=True)
    details = models.JSONField(default=dict)
    sold_at = models.DateTimeField(auto_now_add=True)
