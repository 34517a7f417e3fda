"""Quickstep: the same picture, faster. ComfyUI starts here, and diffusers scripts import `compile_pipeline`."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .compile.diffusers import compile_pipeline as compile_pipeline

WEB_DIRECTORY = "web"


async def comfy_entrypoint() -> Any:
    from .compile.utils.console import escape_log_of
    from .compile.utils.odd_paths import import_by_plain_name

    escape_log_of(__name__)
    import_by_plain_name(__name__)
    from .nodes import Quickstep

    return Quickstep()


def __getattr__(name: str) -> Any:
    """Imported on use, because it needs torch."""
    if name == "compile_pipeline":
        from .compile.diffusers import compile_pipeline

        return compile_pipeline
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
