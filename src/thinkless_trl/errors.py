"""The error for anything that the user can fix."""


class ThinklessError(ValueError):
    """Its message names the cause and the fix. Commands print it without a traceback."""
