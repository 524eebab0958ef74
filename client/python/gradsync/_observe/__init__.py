"""Hooks into PyTorch that tell the coordinator what a rank does, with or without a wrapper.

It may import `_session`, `_compat`, `_errors` and `_base`.
"""
