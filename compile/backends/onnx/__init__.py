"""ONNX Runtime. One export serves every size and every LoRA."""

import importlib.metadata
import shutil
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch

from ...config.target import Target
from ...modeling.layers import Layer
from ...modeling.toolkit import Block
from ...ops.attention import Attention
from ...ops.kernels import reference
from ...ops.operations import Operations
from ...status.status import Status, summary
from ...utils.comparing import disagreement
from ...utils.nested import fresh_containers, map_tensors
from ...utils.outcome import BackendError, Route, is_out_of_memory
from ..base import Backend, Forward
from . import export as onnx_export
from .providers import PROVIDERS, choose_provider, open_session
from .session import Session
from .store import DAMAGED, stored
from .tensorrt import Profile

_MOST_SESSIONS = 4


@dataclass
class _Export:
    folder: Path
    outputs: object
    """The containers that the model's results come in."""
    profile: Profile
    sessions: dict[str | None, Session] = field(default_factory=dict)
    """By the digest of the weights that are baked in."""


class _StandardOperations(Operations):
    def attention(self, usual: Attention, name: str, replaceable: bool) -> Attention:
        return reference.attention


class _RuntimesOperations(Operations):
    def attention(self, usual: Attention, name: str, replaceable: bool) -> Attention:
        return onnx_export.attention_as_one_operator


class OnnxRuntime(Backend):
    route = Route("onnxruntime", "ONNX Runtime")
    first_call_activity = "Preparing ONNX Runtime"
    whole_model = True

    def __init__(self, target: Target) -> None:
        # An export reads each weight as the host has it, and ONNX Runtime picks its own layouts.
        unpacked = replace(target.settings.fusions, packed_qkv=False, packed_timestep=False, skip_concat=False)
        super().__init__(replace(target, settings=replace(target.settings, channels_last=False, fusions=unpacked)))
        self._provider = choose_provider(target.settings.provider, target.device)
        self._bakes = target.settings.optimize_unet and self._provider != "cpu"
        self._has_unet_kernels = PROVIDERS[self._provider].has_unet_kernels
        self.operations = _RuntimesOperations if self._has_unet_kernels else _StandardOperations
        self._kinds: list[Hashable] = []
        self._exports: dict[str, _Export] = {}
        self._version: Hashable = None
        self._digest: str | None = None
        self._status = Status()

    def compile(self, block: Block, repeats: int) -> Forward:
        self._kinds.append(block.kind)
        return block

    def weights_changed(self, version: Hashable) -> None:
        if version != self._version:
            self._version, self._digest = version, None
        for export in self._exports.values():
            for session in export.sessions.values():
                session.has_weights = False

    @contextmanager
    def running(self, status: Status) -> Iterator[None]:
        self._status = status
        with super().running(status):
            yield

    def _onnx_notes(self) -> list[str]:
        wasted = self.target.settings.optimize_unet and not self._bakes
        return [f"{self._provider} provider"] + ["ignored: optimize_unet is for GPU providers"] * wasted

    def why_no_graph(self) -> str | None:
        return "ONNX Runtime launches its own work"

    def run_model(self, forward: Forward, layers: Sequence[Layer], inputs: object, use_graph: bool = False) -> object:
        form = onnx_export.form_of(inputs)
        if self._provider == "tensorrt" and form in self._exports and not self._exports[form].profile.holds(inputs):
            del self._exports[form]
        if form not in self._exports:
            if len(self._exports) >= _MOST_SESSIONS:
                del self._exports[next(iter(self._exports))]
            self._exports[form] = self._export(forward, layers, inputs, form)
        export = self._exports[form]
        session = self._session(export, layers)
        if not session.has_weights:
            lent = {id(tensor) for layer in layers for tensor in (layer.stored_weight, layer.stored_bias)}
            session.bind_weights(onnx_export.named_weights(layers), lent)
        results = session.run(onnx_export.named_inputs(inputs), self.target.device, use_graph)
        self.has_replayed = session.has_replayed
        if use_graph and session.why_no_graph and not session.has_replayed:
            self._status.note(f"no CUDA graph: {session.why_no_graph}")
        result = onnx_export.refilled(export.outputs, results)
        if not session.checked:
            if wrong := disagreement(result, forward(fresh_containers(inputs)), self.target.dtype):
                raise BackendError(f"an ONNX export gave {wrong} in its self-check, and ONNX Runtime is off")
            session.checked = True
        return result

    def _export(self, forward: Forward, layers: Sequence[Layer], inputs: object, form: str) -> _Export:
        with onnx_export.OpTrace() as trace:
            outputs = map_tensors(lambda _: torch.empty(0), forward(fresh_containers(inputs)))
        opset = PROVIDERS[self._provider].opset
        versions = torch.__version__, importlib.metadata.version("onnxscript"), opset
        shapes = [(layer.shape, getattr(layer, "geometry", None), getattr(layer, "groups", None)) for layer in layers]
        key = versions, self.target.dtype, form, shapes, self._kinds, trace.steps, self._has_unet_kernels
        write = partial(onnx_export.export, forward, layers, inputs, opset)
        profile = Profile.around(inputs)
        folder, session = self._open("onnx", key, write, profile)
        return _Export(folder, outputs, profile, {None: session})

    def _session(self, export: _Export, layers: Sequence[Layer]) -> Session:
        if self._bakes and self._version is None:
            self._status.note("optimize_unet is off while weights can change without notice")
        if not self._bakes or self._version is None:
            return export.sessions[None]
        if self._digest is None:
            self._digest = onnx_export.digest_of_weights(onnx_export.named_weights(layers))
        if self._digest not in export.sessions:
            export.sessions = {None: export.sessions[None]}
            write = partial(onnx_export.bake, export.folder, onnx_export.named_weights(layers), self._has_unet_kernels)
            key = export.folder.name, self._digest, self._has_unet_kernels
            _, export.sessions[self._digest] = self._open("onnx-baked", key, write, export.profile)
        return export.sessions[self._digest]

    def _open(self, shelf: str, key: object, write: Callable[[Path], None], profile: Profile) -> tuple[Path, Session]:
        """A stored export that does not load is written anew, once."""
        target, status, cache = self.target, self._status, self.target.cache
        reachable = PROVIDERS[self._provider].reads_gpu_memory
        for _ in range(2):
            target.poll_cancel()
            found = False
            try:
                folder, found = stored(cache, shelf, key, write, status)
                file = folder / onnx_export.MODEL_FILE
                opened = partial(open_session, file, self._provider, target.device, target.dtype, profile)
                graphs = target.settings.cuda_graphs and PROVIDERS[self._provider].has_graphs
                session = Session(opened, target.device if reachable else torch.device("cpu"), graphs)
            except Exception as error:
                if isinstance(error, BackendError) or is_out_of_memory(error):
                    raise
                problem = error
                if not found:
                    break
                status.note(DAMAGED)
                shutil.rmtree(folder, ignore_errors=True)
                cache = cache.spare() if folder.exists() else cache
            else:
                status.cache_loads += found
                status.builds += not found
                return folder, session
        cause = summary(problem.__cause__ or problem)
        raise BackendError(f"ONNX Runtime cannot take this model ({cause}); set backend to auto") from problem
