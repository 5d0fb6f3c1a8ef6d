"""Tenants, their pipelines and budgets, and recovery after a restart. There are no sockets and no clock here."""
