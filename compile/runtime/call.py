"""Describes one call of one region. Each kind of model has a subclass, and none holds any policy."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import nn

from ..backends import Backend, backend_chain
from ..config.settings import Settings
from ..modeling.layers import Layer
from ..modeling.pieces import Pieces
from ..modeling.toolkit import Toolkit
from ..utils.nested import shapes_in
from .binder import WeightBinder, WeightRequest
from .guards import Setting

Model = TypeVar("Model")
Inputs = TypeVar("Inputs")


@dataclass(frozen=True)
class Twin(Generic[Model]):
    """A private copy of a region, which computes what the region does."""

    model: Model
    """What `Call.run_twin` is given."""
    binder: WeightBinder
    layers: Sequence[Layer] = ()
    streaming_binder: WeightBinder | None = None
    """Takes the binder's place where the weights do not all fit."""
    kind: Hashable = None
    """Regions of one kind share their self-checks and their failures."""
    tolerance: float = 0.0
    """How far its weight formats let a right result stray, if further than its type does."""


@dataclass(frozen=True, kw_only=True)
class Call(WeightRequest, ABC, Generic[Model, Inputs]):
    """A region is what takes one route: a whole UNet, VAE or text encoder, or one block of a transformer."""

    is_a_block: ClassVar[bool] = False
    """Whether the region is one of many blocks in a step. A block may change its inputs, and may call foreign code."""
    runs_at_each_step: ClassVar[bool] = True
    """Otherwise the region runs once in a job, or once for each tile."""

    module: nn.Module
    inputs: Inputs
    """Tensors and plain values in containers. An unpatched whole model reads nothing else but its weights."""
    place: str = ""
    """Where the region lies in the model, if it is not all of the model."""
    least_magnitude: float = 0.0
    """The self-check judges a result whose values are smaller as if they were this large."""

    @cached_property
    def size(self) -> tuple[torch.Size, ...]:
        return shapes_in(self.inputs)

    @abstractmethod
    def build_twin(self, kit: Toolkit) -> Twin[Model]:
        """Raises `Unsupported` if the module can have none."""

    @abstractmethod
    def run_twin(self, model: Model, inputs: Inputs, pieces: Pieces) -> object: ...

    @abstractmethod
    def run_reference(self, inputs: Inputs) -> object:
        """The host's forward over `inputs`, for the self-check."""

    @abstractmethod
    def run_host(self) -> object:
        """The call just as the host would have made it."""

    def backends(self, settings: Settings) -> list[type[Backend]]:
        """In the order in which they are tried."""
        return backend_chain(settings, self.device)

    def check_key(self, model: Model) -> Hashable:
        """Calls with equal keys share one self-check. Raises `Unsupported` if `model` cannot make this call."""
        return None

    def sample_for_check(self) -> "Call[Model, Inputs]":
        """The call that the self-check makes. Another stands in for one that is slow, or that runs patches."""
        return self

    def tolerance(self) -> float:
        """How far a right result of this call may stray, if further than its type and its twin's weights allow."""
        return 0.0

    def variant(self) -> Sequence[str]:
        """Names what else than the model and the size decides this call's speed."""
        return (*self.patch_names(), self.why_no_graph() or "")

    def can_be_timed(self, is_whole: bool) -> bool:
        """Whether `run_reference` does this call's work, and its inputs hold no patch."""
        return is_whole and self.sample_for_check() is self

    def without_patches(self) -> "Call[Model, Inputs]":
        """A call in which the host does the work of our pieces, and none of the patches' work."""
        return self

    def layers_for_check(self, model: Model) -> "Call[Model, Inputs]":
        """For a block that calls foreign code: a call that runs only the layers which the twin replaces."""
        raise NotImplementedError

    def patch_names(self) -> Sequence[str]:
        """The kinds of patch that a whole model runs between its pieces."""
        return ()

    def wants_graph(self) -> bool:
        """Whether a CUDA graph is worth its memory."""
        return self.runs_at_each_step

    def why_no_graph(self) -> str | None:
        return None

    def follow(self, model: Model, settings: Sequence[Setting]) -> bool:
        """Gives `model` the new values of these attributes. Returns False if it must be built anew for them."""
        return False

    def without_compiling(self, model: Model) -> AbstractContextManager[None]:
        """Within it `model` does without our kernels. This finishes a call that failed after foreign code had run."""
        return nullcontext()

    def without_coarse_rounding(self, model: Model) -> AbstractContextManager[None]:
        """Within it neither `model` nor the host rounds activations so coarsely that a check would be blind."""
        return nullcontext()


AnyCall = Call[Any, Any]
