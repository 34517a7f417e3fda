"""The nodes. They only describe inputs and hand them on."""

from comfy_api.latest import ComfyExtension, io

from .benchmark.node import Benchmark, BenchmarkAdvanced
from .compile_parts import CompileCLIP, CompileControlNet, CompileUpscaleModel, CompileVAE
from .compile_unet import CompileUNet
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
        return [*parts, QuantizeInt8, Benchmark, BenchmarkAdvanced, *for_onediff]
