"""Reads the environment, without PyTorch or the native module."""

import os


def setting(variable: str) -> str:
    """Empty if unset. Files of variables often leave a carriage return or a space behind."""
    return os.environ.get(variable, "").strip()


def is_disabled() -> bool:
    """Whether the user has asked for PyTorch's own behaviour."""
    value = setting("GRADSYNC_DISABLE")
    if value.lower() in ("1", "on", "true", "t", "yes", "y"):
        return True
    if value.lower() in ("", "0", "off", "false", "f", "no", "n"):
        return False
    raise ValueError(f'GRADSYNC_DISABLE must be 1 or 0, on or off, true or false, not "{value}"')


def averages_bypass() -> bool:
    """Whether a backward that bypasses the wrapper is a step."""
    value = setting("GRADSYNC_BYPASS")
    if value.lower() not in ("", "local", "average"):
        raise ValueError(f'GRADSYNC_BYPASS must be local or average, not "{value}"')
    return value.lower() == "average"
