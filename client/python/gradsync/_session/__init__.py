"""Connects a rank to its job: finds or starts the coordinator, and keeps the connection.

It may import `_compat`, `_errors` and `_base`.
"""
