from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True
    operations = (
        migrations.CreateModel(
            name="Sale",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("item", models.TextField(unique=True)),
                ("details", models.JSONField(default=dict)),
                ("sold_at", models.DateTimeField(auto_now_add=True)),
            ],
        ),
    )
