"""Reads settings from environment variables, without loading PyTorch or the native module."""

import os


def setting(variable: str) -> str:
    """Returns the value of an environment variable, or an empty string if it is not set.

    White space is stripped, because files of variables often leave a carriage return or a space.
    """
    return os.environ.get(variable, "").strip()


def is_disabled() -> bool:
    """Whether GRADSYNC_DISABLE asks for stock PyTorch. Raises ValueError for a bad value."""
    value = setting("GRADSYNC_DISABLE")
    if value.lower() in ("1", "on", "true", "t", "yes", "y"):
        return True
    if value.lower() in ("", "0", "off", "false", "f", "no", "n"):
        return False
    raise ValueError(f'GRADSYNC_DISABLE must be 1 or 0, on or off, true or false, not "{value}"')


def averages_bypass() -> bool:
    """Whether GRADSYNC_BYPASS asks to average a backward that bypasses the wrapper.

    A backward bypasses the wrapper when its forward called the inner module directly. Raises
    ValueError for a bad value.
    """
    value = setting("GRADSYNC_BYPASS")
    if value.lower() not in ("", "local", "average"):
        raise ValueError(f'GRADSYNC_BYPASS must be local or average, not "{value}"')
    return value.lower() == "average"
