"""What a part and a host tell the Runner. Neither holds any policy."""

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import nn

from ..backends import Backend, backend_chain
from ..cache.store import Cache
from ..config.settings import Settings
from ..modeling.layers import Layer
from ..modeling.repeated_blocks import WholeBlock
from ..modeling.toolkit import Toolkit
from .guards import GuardRules
from .journal import Journal


class Recording:
    """A host's recording of a model's allocations, which it replays in later steps. This one is no recording."""

    def end_early(self) -> None:
        """Ends it for the rest of this step. Comes before work that later steps will not repeat."""

    def after_step(self) -> None: ...


@dataclass
class Host:
    """The program whose models we run."""

    cache: Cache
    rules: GuardRules
    poll_cancel: Callable[[], None] = lambda: None
    cancellations: tuple[type[BaseException], ...] = ()
    """What `poll_cancel` and the host's layers raise when the user cancels."""
    why_no_graph: Callable[[], str | None] = lambda: None
    keep: Callable[[int], None] = lambda held_bytes: None
    """Is told how much memory stays held after a run."""
    without_evictions: Callable[[], AbstractContextManager[Any]] = nullcontext
    """Surrounds a capture. To evict a weight the host waits for the GPU, which would break it."""
    recording: Recording = field(default_factory=Recording)


class WeightBinder:
    """Makes a twin's weights present for one call. They are valid from `bind` to `unbind`."""

    moved = False
    """Set when a lent weight gets another address, which makes CUDA graphs invalid."""
    why_no_graph: str | None = None
    """Why a CUDA graph could not follow the weights that it now holds."""
    version: Hashable = None
    """Equal versions mean equal values. None is unknown."""

    def bind(self, call: "Call") -> Collection[Layer]:
        """Returns the layers that were given weights anew. Raises `DoesNotFit`, `PageFaultRefused` or `StaleTwin`."""
        return ()

    def preload(self, call: "Call") -> None:
        """Comes before a self-check, since the host rounds a LoRA into a weight only after its first use."""

    def unbind(self) -> None: ...

    def abandon_step(self) -> None:
        """The model's forward is about to be unwound, and will not release what it has fetched for this region."""

    def release_weights(self) -> None:
        """Drop what keeps the host's memory alive."""

    def reset(self) -> None:
        """The layers' own buffers have been made or freed."""

    def prioritize(self) -> None:
        """Let the weights come back after a shortage."""

    def spare_bytes(self, call: "Call") -> float:
        """The memory left once all weights are present."""
        return math.inf


class Twin(NamedTuple):
    """A private copy of a region, which computes what the region does."""

    model: Any
    """What `Call.on_twin` is given."""
    binder: WeightBinder
    layers: Sequence[Layer] = ()
    kind: Hashable = None
    """Regions of one kind share their self-checks and their failures."""
    tolerance: float = 0.0
    """How far its weight formats let a right result stray, if further than its type does."""
    block: WholeBlock | None = None
    """Set if it is one of many blocks, and may be replayed as a small graph."""
    pager: WeightBinder | None = None
    """Takes the lender's place where the weights do not all fit."""


@dataclass(frozen=True)
class Part:
    """One thing that we speed up."""

    twin: Callable[["Call", Toolkit], Twin]
    """Raises `Unsupported` if the call's module can have none."""
    compilers: Callable[[Settings, torch.device], list[type[Backend]]] = backend_chain
    functions: tuple[tuple[ModuleType, str], ...] = ()
    """The host's functions that its modules call."""
    replays: bool = True
    """Whether a CUDA graph is worth its memory."""
    in_place: bool = False
    """Whether a call may change the tensors that it is given."""
    calls_out: bool = False
    """Whether its twin can call a module that runs another pack's code, as that module is."""


class Patches(NamedTuple):
    """Other nodes' code that must run inside the region."""

    names: Sequence[str]
    on_twin: Callable[[Any, Any], Any]
    """Takes the place of the call's own."""


@dataclass
class Call:
    """One call of one region, described so that it can be made on any route."""

    module: nn.Module
    part: Part
    dtype: torch.dtype
    device: torch.device
    inputs: Any
    """Tensors and plain values in containers: all that the unpatched region reads."""
    on_plain: Callable[[Any], Any]
    """The host's forward over `inputs`, without patches. It has no side effects."""
    on_twin: Callable[[Any, Any], Any]
    """The same, on a twin's model."""
    fall_back: Callable[[], Any]
    """The call just as the host would have made it."""
    constants: Any = None
    """What else the region reads. It is part of a graph's key."""
    place: str = ""
    """Where the region lies in the model, if it is not all of it."""
    patcher: Any = None
    """What the lender needs to know of the host's state."""
    working_bytes: float | None = 0.0
    """The host's estimate of the call's activations, if it has one."""
    admit: Callable[[Any], Hashable] = lambda model: None
    """Raises `Unsupported` if a twin's model cannot make this call. Returns the task: each gets a self-check."""
    task: Hashable = None
    """What `admit` has returned."""
    journal: Journal | None = None
    """Set by `admit` if the region calls out. Then `on_plain` and `fall_back` repeat no call that it has kept."""
    patches: Patches | None = None
    why_no_graph: str | None = None
    rehearsal: Callable[[], Any] | None = None
    """Makes small inputs for the self-check, where running these twice would take long."""
    least_magnitude: float = 0.0
    """The self-check judges a result whose values are smaller as if they were this large."""
