"""What a translation raises where it has to give up."""

from rabbet.base.errors import RabbetError


class Unsupported(RabbetError, NotImplementedError):
    """PyTorch code that has no translation."""
