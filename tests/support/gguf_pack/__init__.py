"""Stands in for ComfyUI-GGUF: its node and the attributes of its layers, over the gguf library's own unpacking."""

import comfy.lora
import comfy.model_patcher
import comfy.ops
import comfy.sd
import comfy.utils
import folder_paths
import torch


class GGMLTensor(torch.Tensor):
    """Bytes that claim the shape of the weight in them."""

    tensor_type, patches = None, ()

    @property
    def shape(self):
        return vars(self).get("tensor_shape", self.size())

    def like(self, other):
        vars(self).update(vars(other))
        return self

    def to(self, *args, **kwargs):
        return super().to(*args, **kwargs).like(self)

    def detach(self):
        return self


def is_packed(tensor):
    return getattr(getattr(tensor, "tensor_type", None), "name", "F32") not in ("F16", "F32")


class Unpacking:
    patch_dtype = None

    def is_ggml_quantized(self):
        return is_packed(self.weight)

    def get_weight(self, tensor, dtype):
        import gguf

        weight = tensor.as_subclass(torch.Tensor)
        if is_packed(tensor):
            weight = torch.from_numpy(gguf.quants.dequantize(weight.cpu().numpy(), tensor.tensor_type))
        weight = weight.to(tensor.device, dtype).view(tensor.shape)
        for patches, key in getattr(tensor, "patches", ()):
            weight = comfy.lora.calculate_weight(patches, weight, key)
        return weight


class Operations(comfy.ops.manual_cast):
    class Linear(Unpacking, comfy.ops.manual_cast.Linear):
        def _load_from_state_dict(self, weights, prefix, *_):
            for name in ("weight", "bias"):
                found = weights.get(prefix + name)
                setattr(self, name, None if found is None else torch.nn.Parameter(found, requires_grad=False))

        def forward_comfy_cast_weights(self, tokens):
            if not is_packed(self.weight):
                return super().forward_comfy_cast_weights(tokens).as_subclass(torch.Tensor)
            stored = (self.weight, self.bias)
            unpacked = [
                None if each is None else self.get_weight(each.to(tokens.device), tokens.dtype) for each in stored
            ]
            return torch.nn.functional.linear(tokens, *unpacked)

    class LayerNorm(Unpacking, comfy.ops.manual_cast.LayerNorm):
        pass


class Patcher(comfy.model_patcher.ModelPatcher):
    """Hangs a LoRA on a packed weight, and changes none of its bytes."""

    def patch_weight_to_device(self, key, *args, **kwargs):
        weight = comfy.utils.get_attr(self.model, key)
        if not is_packed(weight):
            return super().patch_weight_to_device(key, *args, **kwargs)
        weight.patches = [(self.patches[key], key)] if key in self.patches else []

    def load(self, *args, **kwargs):
        super().load(*args, **{**kwargs, "force_patch_weights": True})


class UnetLoaderGGUF:
    RETURN_TYPES, FUNCTION = ("MODEL",), "load"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"unet_name": ("STRING", {})}}

    def load(self, unet_name):
        import gguf

        weights = {}
        for stored in gguf.GGUFReader(folder_paths.get_full_path("diffusion_models", unet_name)).tensors:
            weights[stored.name] = tensor = GGMLTensor(torch.tensor(stored.data))
            tensor.tensor_type, tensor.tensor_shape = stored.tensor_type, torch.Size(stored.shape[::-1].tolist())
            if tensor.ndim != 2:  # The pack has a class for each kind of layer, to keep its own from spreading.
                weights[stored.name] = tensor.as_subclass(torch.Tensor)
        model = comfy.sd.load_diffusion_model_state_dict(weights, {"custom_operations": Operations})
        return (Patcher(model.model, model.load_device, model.offload_device),)


NODE_CLASS_MAPPINGS = {"UnetLoaderGGUF": UnetLoaderGGUF}
