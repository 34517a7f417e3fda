"""Attaches Quickstep to a CONTROL_NET, on a copy that enters the host's model for each call."""

import copy
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from comfy.cldm.cldm import ControlNet
from comfy.controlnet import ControlBase, ControlLora
from comfy.model_management import get_torch_device
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ....runtime.run import NodeState
from ....utils.outcome import Unsupported
from ....utils.scoped import CALL, Interceptor
from ...host import make_call
from ...ui.forecast import forecast
from ...ui.prompts import running_job_id
from ..control_chain import compiled_links
from .call import ControlNetCall, Keywords, encode_hint
from .control_lora import ControlLoraCall, ControlLoraRegion

# Half of what the host expects a UNet to need.
_WORKING_BYTES_PER_LATENT_BYTE = 1300


def compile_controlnet(control: ControlBase, node: NodeState) -> ControlBase:
    clone, module = _without_entry(control.copy()), getattr(control, "control_model", None)
    if type(control) is ControlLora:
        region = ControlLoraRegion.of(clone)
        node.expect(forecast(node.settings, get_torch_device(), region.outline))
        return _ControlEntry(node, region).attach(clone)
    if type(module) is not ControlNet or hasattr(control, "control_weights"):
        known = "SD1.5, SD2.1 and SDXL ControlNets and Control-LoRAs"
        node.stay_plain(f"only {known} gain; this is a {type(module or control).__name__}")
        return clone
    clone.control_model_wrapped = control.control_model_wrapped.clone()
    node.expect(forecast(node.settings, clone.control_model_wrapped.load_device, control.control_model))
    return _ControlEntry(node).attach(clone)


class _ControlEntry:
    """Gives a ControlNet of our own, and its copies, other methods. Packs tell by its class how to convert it."""

    def __init__(self, node: NodeState, lora: ControlLoraRegion | None = None) -> None:
        self.node, self._lora = node, lora
        self._encoded_hints = WeakIdKeyDictionary()

    def attach(self, control: ControlBase) -> ControlBase:
        methods: dict[str, Callable[..., object]] = {"copy_to": self._copy_to, "__reduce_ex__": self._reduce}
        methods |= {"get_control": self._get_control, "__deepcopy__": self._deep_copy}
        if self._lora is not None:
            methods |= {"pre_run": self._pre_run, "cleanup": self._cleanup}
        state = vars(_without_entry(control))
        # Advanced-ControlNet has methods of its own on the instance.
        state.update(quickstep=self, quickstep_replaced={name: state.get(name) for name in methods})
        state.update({name: MethodType(each, control) for name, each in methods.items()})
        return control

    def _copy_to(self, control: ControlBase, target: ControlBase) -> None:
        """The host calls it for each copy, and so do the packs that convert a ControlNet to a class of their own."""
        _usual(control, "copy_to")(target)
        if self._lora is None or type(target) is ControlLora:
            self.attach(target)

    def _reduce(self, control: ControlBase, protocol: int) -> object:
        """Else `copy.copy` would leave our methods bound to the original."""
        clone = object.__new__(type(control))
        vars(clone).update(vars(control))
        return partial(self.attach, clone), ()

    def _deep_copy(self, control: ControlBase, memo: dict[int, object]) -> object:
        return self.attach(copy.deepcopy(_without_entry(copy.copy(control)), memo))

    def _pre_run(self, control: ControlBase, unet: Any, *args: object, **kwargs: object) -> None:
        """The host builds a Control-LoRA's model anew for each run."""
        assert self._lora is not None
        _usual(control, "pre_run")(unet, *args, **kwargs)
        with self.node.error_boundary():
            control.quickstep_model = self._lora.begin(control.control_model, control.control_weights, unet)

    def _cleanup(self, control: ControlBase) -> None:
        vars(control).pop("quickstep_model", None)
        _usual(control, "cleanup")()

    def _get_control(self, control: ControlBase, *args: object, **kwargs: object) -> object:
        with Interceptor(control.control_model, CALL, partial(self._run, control)):
            return _usual(control, "get_control")(*args, **kwargs)

    def _run(self, control: ControlBase, /, *args: object, **kwargs: Any) -> object:
        call = None
        if kwargs.get("hint", control.cond_hint) is control.cond_hint:  # Otherwise an earlier link shares the model.
            with self.node.error_boundary():
                self.node.begin_for(running_job_id())
                call = self._describe(control, args, kwargs)
        return control.control_model(*args, **kwargs) if call is None else make_call(call, self.node)

    def _describe(self, control: ControlBase, args: tuple[object, ...], given: Keywords) -> ControlNetCall:
        module = control.control_model
        if args or not all(type(given.get(name)) is Tensor for name in ("x", "hint", "context")):
            raise Unsupported("the ControlNet is called in a way that only its own code knows")
        image, hint = given["x"], given["hint"]
        types = tuple(given.get("control_type", ())) if module.control_add_embedding is not None else ()
        if any(each >= module.num_control_type for each in types):
            raise Unsupported("the ControlNet lacks this type")  # The host's error names the ControlNet to use.
        encoded = self._encoded_hints.setdefault(hint, {})  # The host makes a new hint for each run.
        if (use := (types, len(image))) not in encoded:
            encoded[use] = encode_hint(module, hint, list(types), image)
        fields: Keywords = {
            "dtype": image.dtype,
            "device": image.device,
            "working_bytes": image.nbytes * _WORKING_BYTES_PER_LATENT_BYTE,
            "inputs": {**given, **encoded[use]},
            "running": module,
            "as_given": given,
        }
        if self._lora is None:
            return ControlNetCall(module=module, patcher=control.control_model_wrapped, **fields)
        outline, patcher = control.quickstep_model.lasting
        return ControlLoraCall(module=outline, patcher=patcher, model=control.quickstep_model, **fields)


def _usual(control: ControlBase, name: str) -> Callable[..., object]:
    """The method that ours has taken the place of."""
    method: Callable[..., object] = control.quickstep_replaced[name] or partial(getattr(type(control), name), control)
    return method


def _without_entry(control: ControlBase) -> ControlBase:
    state = vars(control)
    for name, method in state.pop("quickstep_replaced", {}).items():
        state.pop(name) if method is None else state.update({name: method})
    for name in ("quickstep", "quickstep_model"):
        state.pop(name, None)
    return control


def plain_conditioning(conditioning: Any) -> Any:
    """`conditioning` with our compilation taken off its ControlNets.

    To keep the ControlNets that positive and negative share as one, pass both joined, and split them.
    """
    copies: dict[int, Any] = {}

    def plain(control: ControlBase) -> ControlBase:
        if not any(compiled_links(control)):
            return control
        if id(control) not in copies:
            copies[id(control)] = clone = _without_entry(control.copy())
            if hasattr(control, "quickstep") and type(clone) is not ControlLora:
                clone.control_model_wrapped = clone.control_model_wrapped.clone()
            clone.set_previous_controlnet(plain(control.previous_controlnet))
        return copies[id(control)]

    return [
        [text, {**extras, "control": plain(extras["control"])} if "control" in extras else extras]
        for text, extras in conditioning
    ]
