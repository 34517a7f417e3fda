"""The nodes. They only describe inputs and hand them on."""

from comfy_api.latest import ComfyExtension, io

from .benchmark.node import Benchmark, BenchmarkAdvanced
from .compare.node import CompareSpeedups, CompareSpeedupsAdvanced
from .compile_parts import CompileCLIP, CompileControlNet, CompileUpscaleModel, CompileVAE
from .compile_unet import CompileUNet
from .fp16_accumulation import Fp16Accumulation
from .onediff.loaders import CheckpointLoader, ControlNetLoader
from .onediff.replacements import register_replacements
from .onediff.settings import OneDiffSettings
from .quantize import QuantizeInt8
from .routes import register_routes


class Quickstep(ComfyExtension):
    async def on_load(self) -> None:
        register_routes()
        await register_replacements()

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        for_onediff: list[type[io.ComfyNode]] = [OneDiffSettings, CheckpointLoader, ControlNetLoader]
        parts: list[type[io.ComfyNode]] = [CompileUNet, CompileVAE, CompileControlNet, CompileCLIP, CompileUpscaleModel]
        measuring: list[type[io.ComfyNode]] = [Benchmark, BenchmarkAdvanced, CompareSpeedups, CompareSpeedupsAdvanced]
        return [*parts, *measuring, QuantizeInt8, Fp16Accumulation, *for_onediff]
