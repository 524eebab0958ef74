"""`gradsync.gather`, which joins the evaluation results of all ranks.

It uses only PyTorch's public API. It imports no other part of gradsync, and no layer imports it.
"""
