"""The one exception that is shown to users without a traceback."""


class UserError(ValueError):
    """Bad input or a bad setup. The message names the cause and the cure."""
