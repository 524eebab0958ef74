"""Watches training itself: backwards, updates and batches, with or without a wrapper.

A *watched model* is one whose gradients are moved by FSDP, DTensors, DeepSpeed or the script. Start
with `hooks`, which shows what runs when. It may import `_observe`, `_session`, `_compat`, `_errors`
and `_base`.
"""
