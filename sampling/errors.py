"""The error for a request whose own constraints cannot be met."""


class ConstraintError(ValueError):
    """Fails one request as invalid, where any other error in a processor is the server's fault."""
