"""Attaches Quickstep to a VAE, on a copy that enters the host's encoder and decoder for each call."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from comfy.ldm.models.autoencoder import AutoencodingEngine
from comfy.sd import VAE
from torch import Tensor, nn

from ....config.settings import Settings
from ....ops.preload import preload
from ....runtime.call import AnyCall
from ....runtime.run import NodeState, Run
from ....status.status import Forecast
from ....utils.outcome import Reason, Unsupported
from ....utils.scoped import CALL, Interceptor
from ...entry import Entry, with_entry, without_entry
from ...host import make_call
from ...protocols import Patcher
from ...ui.forecast import forecast
from ..transformer import call_by_blocks, why_never_fast
from .image import ImageCall
from .video import VideoCall, VideoKind, is_usual_call, video_kind

_HALVES = {"encode": "encoder", "decode": "decoder"}


def compile_vae(vae: VAE, node: NodeState) -> VAE:
    vae = plain_vae(vae)
    autoencoder = vae.first_stage_model
    axes = getattr(vae, "latent_dim", None)  # Another pack's wrapper may lack it.
    kind = video_kind(autoencoder, axes)
    if kind is None and (not isinstance(autoencoder, AutoencodingEngine) or axes != 2):
        known = "the SD, SDXL and Flux kinds of image VAE and the Wan, Hunyuan, LTX and H3 kinds of video VAE"
        node.stay_plain(f"only {known} are sped up; this is a {type(autoencoder).__name__}")
        return vae
    node.expect(_forecast(node.settings, kind, autoencoder, vae.patcher.load_device))
    return with_entry(vae, _VaeEntry(node, kind))


def plain_vae(vae: VAE) -> VAE:
    """A copy of `vae` with our compilation taken off. It shares the weights."""
    plain = without_entry(copy.copy(vae))
    if hasattr(vae, "patcher"):  # A checkpoint without a VAE gives one that has none.
        plain.patcher = vae.patcher.clone()
    return plain


def _forecast(settings: Settings, kind: VideoKind | None, autoencoder: Any, device: torch.device) -> Forecast:
    if kind is None or not kind.decodes_by_blocks:
        return forecast(settings, device, autoencoder, has_back_ends=kind is None)
    if reason := _quantised(autoencoder.decoder) or why_never_fast(settings, autoencoder.decoder, device):
        return Forecast(False, reason.words)
    if device.type == "cuda":
        preload(inductor=settings.wants_inductor)
    return forecast(settings, device, autoencoder.decoder, by_blocks=True)


def _quantised(decoder: nn.Module) -> Reason | None:
    """For such a decoder the host picks int8 attention, and folds the norms and residuals into its int8 layers."""
    is_quantised = any(hasattr(each, "_qdata") for each in decoder.parameters())
    return Reason("ComfyUI has its own fast path for a quantised decoder") if is_quantised else None


class _VaeEntry(Entry):
    methods = tuple(_HALVES)
    why_unreached = "another node runs the VAE in its own way"

    def __init__(self, node: NodeState, kind: VideoKind | None) -> None:
        super().__init__(node)
        self._kind = kind

    def interceptors(self, owner: VAE, method: str) -> list[AbstractContextManager[object]]:
        kind, model, task = self._kind, owner.first_stage_model, next(filter(method.startswith, _HALVES))
        module, name = (model, task) if kind and kind.runs_whole else (getattr(model, _HALVES[task]), CALL)
        interceptor = Interceptor(module, name, partial(self._run, module, owner.patcher, task))
        # A decoder of blocks is called tile by tile, a hundred times.
        return [self._in_one_run(), interceptor] if kind and kind.decodes_by_blocks else [interceptor]

    @contextmanager
    def _in_one_run(self) -> Iterator[None]:
        with Run() as run, self.node.within(run):
            yield

    def _run(self, module: Any, patcher: Patcher, task: str, /, *args: Any, **kwargs: object) -> object:
        kind, node = self._kind, self.node
        run = partial(getattr(module, task) if kind and kind.runs_whole else module, *args, **kwargs)
        with node.error_boundary():
            if kind is not None and not is_usual_call(kind, args, kwargs):
                raise Unsupported(self.why_unreached)
            if kind is not None and kind.decodes_by_blocks and task == "decode":
                if reason := _quantised(module):
                    raise Unsupported(*reason)
                run = partial(call_by_blocks, node, module, patcher, args[0].dtype, args[0].device, args, kwargs)
            else:
                run = partial(make_call, self._describe(module, patcher, task, args, kwargs), node)
        return run()

    def _describe(
        self, module: nn.Module, patcher: Patcher, task: str, args: tuple[Tensor, ...], kwargs: dict[str, object]
    ) -> AnyCall:
        kind, backend = self._kind, self.node.settings.backend
        if kind is None:
            if len(args) != 1 or kwargs or args[0].ndim != 4:
                raise Unsupported("the VAE is called with options that only its own code knows")
            return ImageCall.describe(module, patcher, task, args[0])
        if args[0].shape[2] == 1 and not kind.gains_on_one_frame:
            raise Unsupported("this VAE gains nothing on a single frame")
        if backend not in ("auto", "fused"):
            self.node.status.note(f"the {backend} back end is for image VAEs, so fused runs")
        return VideoCall.describe(kind, module, patcher, task, args[0], kwargs)
