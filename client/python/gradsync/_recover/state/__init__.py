"""Turns what a rank trains with into plain data and tensors, and back."""
