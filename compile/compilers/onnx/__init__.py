"""ONNX Runtime. One export serves every size and every LoRA."""

import importlib.metadata
import shutil
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...config.target import Target
from ...core.agreement import disagreement
from ...core.nested import fresh_containers, map_tensors
from ...core.outcome import BackendError, Route, is_out_of_memory
from ...core.status import Status, summary
from ...model.layers import Layer
from ...model.toolkit import Block
from ...ops.attention import Attention
from ...ops.kernels import reference
from ...ops.operations import Operations
from ..base import Compiler, Forward
from . import export as onnx_export
from .providers import PROVIDERS, choose_provider, open_session
from .store import DAMAGED, stored
from .tensorrt import Profile

_OPTIMISER_OPSET = 20
_MOST_SESSIONS = 4
# Numbers of `onnx.TensorProto`.
_ELEMENT_TYPES = {torch.float32: 1, torch.int32: 6, torch.int64: 7, torch.bool: 9, torch.float16: 10}
_ELEMENT_TYPES |= {torch.float64: 11, torch.bfloat16: 16}


class _Session:
    """Runs on torch's tensors where they lie, or on copies if the provider cannot reach them."""

    def __init__(self, session: Any, memory: torch.device) -> None:
        self._session, self._memory = session, memory
        self._binding = session.io_binding()
        self._wanted = {each.name for each in session.get_inputs()}
        self.weight_copies: list[Tensor] | None = None
        """None until the present weights are bound."""
        self.checked = False

    def bind(self, tensors: Mapping[str, Tensor]) -> list[Tensor]:
        """Returns the copies that it made, which must live as long as they are bound."""
        copies = []
        for name, tensor in tensors.items():
            if name in self._wanted:
                bound = tensor.to(self._memory).contiguous()
                copies.append(bound)
                place = self._memory.type, self._memory.index or 0
                self._binding.bind_input(name, *place, _ELEMENT_TYPES[bound.dtype], bound.shape, bound.data_ptr())
        return copies

    def run(self, inputs: Mapping[str, Tensor], device: torch.device) -> list[Tensor]:
        copies = self.bind(inputs)
        self._binding.clear_binding_outputs()
        for output in self._session.get_outputs():
            self._binding.bind_output(output.name, self._memory.type, self._memory.index or 0)
        self._wait_for_torch()
        self._session.run_with_iobinding(self._binding)
        self._binding.synchronize_outputs()
        del copies
        results = [_as_tensor(value).to(device, copy=True) for value in self._binding.get_outputs()]
        self._wait_for_torch()
        return results

    def _wait_for_torch(self) -> None:
        """ONNX Runtime works on a stream of its own."""
        if self._memory.type == "cuda":
            torch.cuda.current_stream(self._memory).synchronize()


def _as_tensor(value: Any) -> Tensor:
    return torch.from_numpy(value.numpy()) if value.device_name() == "cpu" else torch.from_dlpack(value)


@dataclass
class _Export:
    folder: Path
    outputs: Any
    """The containers that the model's results come in."""
    profile: Profile
    sessions: dict[str | None, _Session] = field(default_factory=dict)
    """By the digest of the weights that are baked in."""


class _ExportedOperations(Operations):
    def attention(self, usual: Attention, name: str, replaceable: bool) -> Attention:
        return reference.attention


class OnnxRuntime(Compiler):
    route = Route("onnxruntime", "ONNX Runtime")
    operations = _ExportedOperations
    first_call_activity = "Preparing ONNX Runtime"
    whole_model = True

    def __init__(self, target: Target) -> None:
        # An export reads each weight as the host has it, and ONNX Runtime picks its own layouts.
        unpacked = replace(target.settings.fusions, packed_qkv=False, packed_timestep=False, skip_concat=False)
        super().__init__(replace(target, settings=replace(target.settings, channels_last=False, fusions=unpacked)))
        self._provider = choose_provider(target.settings.provider, target.device)
        self._bakes = target.settings.optimize_unet and self._provider != "cpu"
        self._kinds: list[Hashable] = []
        self._exports: dict[str, _Export] = {}
        self._version: Hashable = None
        self._digest: str | None = None
        self._status = Status()

    def compile(self, block: Block, repeats: int) -> Forward:
        self._kinds.append(block.kind)
        return block

    def compile_model(self, forward: Forward, layers: Sequence[Layer]) -> Forward:
        return partial(self._run, forward, layers)

    def weights_changed(self, version: Hashable) -> None:
        if version != self._version:
            self._version, self._digest = version, None
        for export in self._exports.values():
            for session in export.sessions.values():
                session.weight_copies = None

    @contextmanager
    def running(self, status: Status) -> Iterator[None]:
        self._status = status
        with super().running(status):
            yield

    def _onnx_notes(self) -> list[str]:
        wasted = self.target.settings.optimize_unet and not self._bakes
        return [f"{self._provider} provider"] + ["ignored: optimize_unet is for GPU providers"] * wasted

    def graph_obstacle(self) -> str | None:
        return "ONNX Runtime launches its own work"

    def _run(self, forward: Forward, layers: Sequence[Layer], inputs: Any) -> Any:
        form = onnx_export.form_of(inputs)
        if self._provider == "tensorrt" and form in self._exports and not self._exports[form].profile.holds(inputs):
            del self._exports[form]
        if form not in self._exports:
            if len(self._exports) >= _MOST_SESSIONS:
                del self._exports[next(iter(self._exports))]
            self._exports[form] = self._export(forward, layers, inputs, form)
        export = self._exports[form]
        session = self._session(export, layers)
        if session.weight_copies is None:
            weights = onnx_export.named_weights(layers)
            lent = {id(tensor) for layer in layers for tensor in (layer.stored_weight, layer.stored_bias)}
            session.weight_copies = [copy for copy in session.bind(weights) if id(copy) not in lent]
        results = session.run(onnx_export.named_inputs(inputs), self.target.device)
        result = onnx_export.refilled(export.outputs, results)
        if not session.checked:
            if wrong := disagreement(result, forward(fresh_containers(inputs)), self.target.dtype):
                raise BackendError(f"an ONNX export gave {wrong} in its self-check, and ONNX Runtime is off")
            session.checked = True
        return result

    def _export(self, forward: Forward, layers: Sequence[Layer], inputs: Any, form: str) -> _Export:
        with onnx_export.Recipe() as recipe:
            outputs = map_tensors(lambda _: torch.empty(0), forward(fresh_containers(inputs)))
        opset = _OPTIMISER_OPSET if self._bakes else PROVIDERS[self._provider].opset
        versions = torch.__version__, importlib.metadata.version("onnxscript"), opset
        shapes = [(layer.shape, getattr(layer, "geometry", None), getattr(layer, "groups", None)) for layer in layers]
        key = versions, self.target.dtype, form, shapes, self._kinds, recipe.steps
        write = partial(onnx_export.export, forward, layers, inputs, opset)
        profile = Profile.around(inputs)
        folder, session = self._open("onnx", key, write, profile)
        return _Export(folder, outputs, profile, {None: session})

    def _session(self, export: _Export, layers: Sequence[Layer]) -> _Session:
        if self._bakes and self._version is None:
            self._status.note("optimize_unet is off while weights can change without notice")
        if not self._bakes or self._version is None:
            return export.sessions[None]
        if self._digest is None:
            self._digest = onnx_export.digest_of_weights(onnx_export.named_weights(layers))
        if self._digest not in export.sessions:
            export.sessions = {None: export.sessions[None]}
            fuse = PROVIDERS[self._provider].has_unet_kernels
            write = partial(onnx_export.bake, export.folder, onnx_export.named_weights(layers), fuse)
            key = export.folder.name, self._digest, fuse
            _, export.sessions[self._digest] = self._open("onnx-baked", key, write, export.profile)
        return export.sessions[self._digest]

    def _open(self, shelf: str, key: object, write: Callable[[Path], None], profile: Profile) -> tuple[Path, _Session]:
        """A stored export that does not load is written anew, once."""
        target, status, cache = self.target, self._status, self.target.cache
        reachable = PROVIDERS[self._provider].reads_gpu_memory
        for _ in range(2):
            target.poll_cancel()
            found = False
            try:
                folder, found = stored(cache, shelf, key, write, status)
                file = folder / onnx_export.MODEL_FILE
                session = open_session(file, self._provider, target.device, target.dtype, profile)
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
                return folder, _Session(session, target.device if reachable else torch.device("cpu"))
        cause = summary(problem.__cause__ or problem)
        raise BackendError(f"ONNX Runtime cannot take this model ({cause}); set backend to auto") from problem
