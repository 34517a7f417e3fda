"""Chooses how one call is made. The choice is a pure function of a few facts."""

from dataclasses import dataclass

from ..utils.outcome import Cause, DoesNotFit, Reason, Unsupported
from .memory import Tier

_GIVEN_UP = {Tier.GRAPHS: "no rearranged weights are kept", Tier.KERNELS: "there is no CUDA graph"}
_STREAMED = Reason("the model does not fit in free memory, so its layers are loaded as they run", Cause.MEMORY)


@dataclass(frozen=True)
class Facts:
    fits: Tier = Tier.DERIVED_WEIGHTS
    """The best tier that free memory allows at this size."""
    fits_all_sizes: Tier = Tier.DERIVED_WEIGHTS
    """The best tier that it allows at every size of this run. Derived weights are too slow to make for each call."""
    slower: frozenset[Tier] = frozenset()
    """The tiers that have measured slower than the host."""
    is_streaming: bool = False
    """Whether each layer's weight is loaded as that layer runs."""
    wants_graph: bool = True
    why_no_graph: str | None = None
    names: tuple[str, str] = ("the fast path", "the host")
    """Of the back end and of the host, for the user."""


@dataclass(frozen=True)
class Plan:
    tier: Tier
    derived: bool = False
    """Whether the twin keeps rearranged copies of weights."""
    use_graph: bool = False
    why_no_graph: str | None = None
    notes: tuple[Reason, ...] = ()


def choose_plan(facts: Facts) -> Plan:
    """Raises `Unsupported` if the host should make the call."""
    fits = Tier.KERNELS if facts.is_streaming else facts.fits
    if fits is Tier.PLAIN:
        raise DoesNotFit
    tier = max(each for each in Tier if each <= fits and each not in facts.slower)
    if tier is Tier.PLAIN:
        slower = "{} measured slower than plain {} on this card".format(*facts.names)
        if facts.is_streaming:
            raise Unsupported(f"the model does not fit in free memory, and {slower}", Cause.MEMORY)
        raise Unsupported(slower)
    if facts.is_streaming:
        return Plan(tier, notes=(_STREAMED,))
    notes: tuple[Reason, ...] = ()
    if tier < facts.fits:
        notes = (Reason(f"{_GIVEN_UP[tier]}, since the full speed-up measured slower here", Cause.REMARK),)
    elif facts.fits in _GIVEN_UP:
        notes = (Reason(f"memory is short, so {_GIVEN_UP[facts.fits]}", Cause.MEMORY),)
    return Plan(
        tier,
        derived=min(tier, facts.fits_all_sizes) is Tier.DERIVED_WEIGHTS,
        use_graph=facts.wants_graph and facts.why_no_graph is None and tier >= Tier.GRAPHS,
        why_no_graph=facts.why_no_graph if facts.wants_graph else None,
        notes=notes,
    )
