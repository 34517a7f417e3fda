"""The route that a call took and the reason for it. Code decides by these types; their words are for the user."""

import enum
from typing import NamedTuple


class Route(NamedTuple):
    name: str
    label: str
    graph: bool = False

    def __str__(self) -> str:
        return f"{self.name}+graph" if self.graph else self.name


PLAIN = Route("host", "Plain")
TORCH = Route("torch", "PyTorch kernels")


class Cause(enum.Enum):
    UNSUPPORTED = enum.auto()
    FOREIGN_CODE = enum.auto()
    MEMORY = enum.auto()
    FAULT = enum.auto()
    REMARK = enum.auto()
    """It cost no route."""


class Reason(NamedTuple):
    words: str
    cause: Cause = Cause.UNSUPPORTED


class Unsupported(Exception):
    """Nothing is broken, but this call cannot be sped up."""

    def __init__(self, words: str, cause: Cause = Cause.UNSUPPORTED) -> None:
        super().__init__(words)
        self.reason = Reason(words, cause)


class DoesNotFit(Unsupported):
    def __init__(self) -> None:
        words = "the model does not fit in free memory; a smaller size or closing other programs may help"
        super().__init__(words, Cause.MEMORY)


class PageFaultRefused(DoesNotFit):
    """The host has refused to keep a weight on the card. It may agree if it is asked again."""


class Unchecked(Unsupported):
    def __init__(self) -> None:
        super().__init__("the plain result is empty or not finite, so the fast one cannot be checked")


class StaleTwin(Exception):
    """A weight has another shape or format than the twin was built for, or the message names another cause."""


class NotWhole(Exception):
    """A block cannot run as one graph, as when it calls foreign code. Nothing of the block has run."""


class BackendError(Exception):
    """A back end cannot run here. The message gives the cause and the remedy."""


def is_out_of_memory(error: BaseException) -> bool:
    """torch's allocator has a class for it. The driver and the libraries have only words."""
    text = f"{type(error).__name__} {error}".lower()
    return any(words in text for words in ("outofmemoryerror", "out of memory", "_alloc_failed"))
