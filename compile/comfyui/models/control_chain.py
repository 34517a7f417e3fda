"""Finds the compiled ControlNets in a sampler's conditioning."""

from collections.abc import Iterator
from typing import Any

_ALL_SIGMAS = (999999999.9, 0.0)  # What the host makes of 0 to 100 percent.


def compiled_links(control: Any) -> Iterator[Any]:
    """The compiled ControlNets down a chain."""
    while control is not None:
        if hasattr(control, "quickstep"):
            yield control
        control = getattr(control, "previous_controlnet", None)


def drop_endless_range(control: Any) -> None:
    """For the run that has just set it. To compare the sigma with one, the host waits for the GPU."""
    if control.timestep_range == _ALL_SIGMAS:
        control.timestep_range = None
