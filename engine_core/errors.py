"""The error that stops a server from starting."""


class StartupError(Exception):
    """A model or setting cannot work. The message is one line that names the cause and, if it can, what would work."""
