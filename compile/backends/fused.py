"""The back end of our own Triton kernels."""

import functools
import importlib
import logging
import os
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

import torch
from torch import Tensor

from ..attention import Attention
from ..cache import Cache
from ..status import Status, summary
from ..tuning import Fastest
from .base import Backend, BackendError, Target
from .triton_support import explain_build_failure, interpreting, require_triton

_DIRECT_KERNELS = ("group_norm", "layer_norm", "geglu", "bias_residual")
_SAMPLE_WIDTH = 256

logger = logging.getLogger(__name__)


def _kernels(name: str) -> Any:
    """Imported on use, because they import Triton."""
    return importlib.import_module(f"..kernels.{name}", __package__)


class FusedBackend(Backend):
    """Some kernels always replace torch's. The others are rivals, which run where they are faster."""

    name = "fused"

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        require_triton()
        settings = target.settings
        self._direct = [name for name in _DIRECT_KERNELS if getattr(settings.fusions, name)]
        if not settings.channels_last and "group_norm" in self._direct:
            self._direct.remove("group_norm")
        for name in self._direct:
            setattr(self, name, getattr(_kernels(name), name))
        self._rivals: set[Hashable] = set()
        """Those that built. A card may lack the instructions or the shared memory for one."""
        self._fastest_geglu = Fastest("geglu", {"separate": super().linear_geglu}, target.cache)

    def linear_geglu(self, tokens: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not self._rivals or not _kernels("linear_geglu").fits(tokens, weight):
            return super().linear_geglu(tokens, weight, bias)
        return self._fastest_geglu((*weight.shape, tokens.numel().bit_length()), tokens, weight, bias)

    def _short_attention(self, usual: Attention) -> Attention | None:
        kernel = _kernels("attention")

        def attend(query: Tensor, key: Tensor, value: Tensor, heads: int) -> Tensor:
            built = ("attention", kernel.tile_width(query.shape[2] // heads)) in self._rivals
            attention: Attention = kernel.attention if built and kernel.fits(query, key, value, heads) else usual
            return attention(query, key, value, heads)

        return attend if self.target.settings.fusions.short_attention else None

    def build(self, status: Status) -> None:
        if interpreting():
            return
        cache = self.target.cache
        with status.working("Building kernels"):
            try:
                self._build_in(cache, status)
            except torch.OutOfMemoryError:
                raise
            except Exception as first_error:
                try:
                    self._build_in(cache.spare(), status, even_over_users=True)
                except Exception as error:
                    raise BackendError(explain_build_failure(error)) from error
                cache.clear_builds()
                status.note(f"the build cache failed ({summary(first_error)}); check that {cache.root} is writable")
        kernel = _kernels("linear_geglu")
        tiles = {
            repr(tile): functools.partial(kernel.linear_geglu, tile=tile)
            for tile in kernel.TILES
            if tile in self._rivals
        }
        self._fastest_geglu = Fastest("geglu", {"separate": super().linear_geglu, **tiles}, cache)

    def _build_in(self, cache: Cache, status: Status, even_over_users: bool = False) -> None:
        """Run each kernel once on a small sample, all at the same time."""
        counts = _kernels("launch").Kernel
        with cache.in_use(even_over_users), ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            builds, loads = counts.builds, counts.cache_loads
            importlib.import_module("triton").runtime.driver.active.get_current_target()
            rivals = {name: pool.submit(self._on_device, sample) for name, sample in self._rival_samples().items()}
            direct = [pool.submit(self._on_device, sample) for sample in self._direct_samples()]
            try:
                while wait([*direct, *rivals.values()], timeout=0.1).not_done:
                    self.target.poll_cancel()
            finally:
                pool.shutdown(cancel_futures=True)
            for unit in direct:
                unit.result()
        for name, unit in rivals.items():
            if unit.exception() is None:
                self._rivals.add(name)
            else:
                logger.debug("%s does not run on this card: %s", name, unit.exception())
        status.builds += counts.builds - builds
        status.cache_loads += counts.cache_loads - loads
        if counts.builds > builds:
            cache.trim()

    def _on_device(self, sample: Callable[[], object]) -> None:
        with torch.cuda.device(self.target.device):
            sample()
            torch.cuda.synchronize()

    def _zeros(self, *shape: int) -> Tensor:
        return torch.zeros(shape, dtype=self.target.dtype, device=self.target.device)

    def _direct_samples(self) -> list[Callable[[], object]]:
        zeros, width = self._zeros, _SAMPLE_WIDTH

        def layer_norm(width: int) -> object:
            return self.layer_norm(zeros(1, width), zeros(width), zeros(width), 1.0)

        # Widths that round up to the same power of two share a kernel.
        norm_widths = {(width - 1).bit_length(): width for width, _ in self.transformer_shapes}
        samples: dict[str, list[Callable[[], object]]] = {
            "group_norm": [lambda: self.group_norm(zeros(1, width, 2, 2), 32, zeros(width), zeros(width), 1.0)],
            "layer_norm": [functools.partial(layer_norm, each) for each in norm_widths.values()],
            "geglu": [lambda: self.geglu(zeros(1, width))] if self.transformer_shapes else [],
            "bias_residual": [lambda: self.bias_residual(zeros(1, width), zeros(width))],
        }
        return [sample for name in self._direct for sample in samples[name]]

    def _rival_samples(self) -> dict[Hashable, Callable[[], object]]:
        samples: dict[Hashable, Callable[[], object]] = {}
        # Before Ampere, Triton multiplies matrices without the tensor cores.
        slow_matmuls = self.target.dtype == torch.float32 or torch.cuda.get_device_capability(self.target.device) < (
            8,
            0,
        )
        if not self.transformer_shapes or slow_matmuls:
            return samples
        fusions, geglu, attention = self.target.settings.fusions, _kernels("linear_geglu"), _kernels("attention")
        if fusions.geglu and fusions.geglu_epilogue:
            layer = self._zeros(1, _SAMPLE_WIDTH), self._zeros(_SAMPLE_WIDTH, _SAMPLE_WIDTH)
            samples |= {tile: functools.partial(geglu.linear_geglu, *layer, tile=tile) for tile in geglu.TILES}
        if fusions.attention and fusions.short_attention:
            for width in {attention.tile_width(width // heads) for width, heads in self.transformer_shapes}:
                samples["attention", width] = functools.partial(attention.attention, *[self._zeros(1, 1, width)] * 3, 1)
        return samples
