"""Run by test_django.py, inside the example project."""
