"""`fusedops.sparse24` under xFormers' name."""

from .sparse24 import *  # noqa: F403
from .sparse24 import __all__ as __all__
