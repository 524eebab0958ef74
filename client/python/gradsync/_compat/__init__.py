"""Adapts to PyTorch: its private API, its operators' arguments, its tensors and its devices.

Nothing here knows of jobs or the coordinator. It may import `_errors` and `_base`.
"""
