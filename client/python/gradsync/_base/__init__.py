"""Small utilities: settings, the launcher's environment, stack frames, the native module.

This is the lowest layer. It imports neither PyTorch nor any other part of gradsync, apart from the
native module in `load`.
"""
