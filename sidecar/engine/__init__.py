"""Tenants, budgets and delivery. Nothing here touches a socket or reads a clock."""
