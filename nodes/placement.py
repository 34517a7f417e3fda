"""Decides where a prompt should get Compile nodes, for the menu command and for Speed up every workflow.

The frontend has resolved the prompt, so subgraphs, promoted widgets and bypassed nodes need no cases here.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

import nodes

from ..compile.comfyui.ui.prompts import Link, Prompt, links_of
from .model_files import parts_that_gain

COMPILE_NODES = {
    "MODEL": ("QuickstepCompileUNet", "model"),
    "VAE": ("QuickstepCompileVAE", "vae"),
    "CLIP": ("QuickstepCompileCLIP", "clip"),
    "CONTROL_NET": ("QuickstepCompileControlNet", "control_net"),
    "UPSCALE_MODEL": ("QuickstepCompileUpscaleModel", "upscale_model"),
}
"""For each type of socket, the node and its input."""
_ALWAYS_WORTH_A_NODE = ("MODEL", "UPSCALE_MODEL")
_ANY_TYPE = ("*", "COMFY_MATCHTYPE_V3")


class Input(NamedTuple):
    node: str
    name: str


class Addition(NamedTuple):
    """A Compile node between one output of a loader and its readers."""

    loader: str
    slot: int
    socket: str
    readers: list[Input]
    spared: list[Input]
    """The readers that keep the plain model, since they lead to a Benchmark's baseline."""


class Placement:
    def __init__(self, prompt: Prompt) -> None:
        """Only the nodes that lead to an output count. In a workflow that has no output yet, all count."""
        self._prompt = prompt
        outputs = [each for each in prompt if getattr(self._class_of(each), "OUTPUT_NODE", False)]
        self._readers: dict[Link, list[Input]] = defaultdict(list)
        for node in sorted(_reachable(outputs or prompt, self._sources_of)):
            for name, link in links_of(prompt[node]).items():
                self._readers[link].append(Input(node, name))

    def has_a_diffusion_model(self) -> bool:
        """Packs with their own loaders and samplers pass their models in sockets of other types."""
        return "MODEL" in map(self._type_of, self._readers)

    def additions(self) -> list[Addition]:
        found = []
        for link, readers in self._readers.items():
            socket = self._type_of(link)
            if socket in COMPILE_NODES and self._is_loaded(link, socket) and self._gains(link[0], socket):
                later = {each: self._later_inputs(each, socket) for each in readers}
                spared = [each for each in readers if any(map(self._is_a_baseline, later[each]))]
                served = [each for each in readers if each not in spared]
                if served and not any(self._compiles(each.node) for reader in readers for each in later[reader]):
                    found.append(Addition(*link, socket, served, spared))
        return sorted(found)

    def _is_loaded(self, link: Link, socket: str) -> bool:
        """Whether the model begins there. A LoRA loader or a pipe passes on a model that an earlier node has loaded."""
        earlier = _reachable([link[0]], self._sources_of)
        types = (self._type_of(each) for node in earlier for each in links_of(self._prompt[node]).values())
        return socket not in types and not self._compiles(link[0])

    def _gains(self, loader: str, socket: str) -> bool:
        """A VAE's, text encoder's or ControlNet's file tells whether it is of a kind that gains."""
        if socket in _ALWAYS_WORTH_A_NODE:
            return True
        if "audio" in self._kind(loader).lower():  # It may read the same file as the video's VAE.
            return False
        values = self._prompt[loader].get("inputs", {}).values()
        return socket in parts_that_gain(each for each in values if isinstance(each, str))

    def _later_inputs(self, reader: Input, socket: str) -> list[Input]:
        """`reader`, and all inputs that its node and later ones pass the model on to."""

        def onward(node: str) -> list[Input]:
            links = (link for link in self._readers if link[0] == node and self._type_of(link) in (socket, *_ANY_TYPE))
            return [each for link in links for each in self._readers[link]]

        passing = _reachable([reader.node], lambda node: (each.node for each in onward(node)))
        return [reader, *(each for node in passing for each in onward(node))]

    def _compiles(self, node: str) -> bool:
        """Ours, ComfyUI's TorchCompileModel, and those of KJNodes, WaveSpeed and TeaCache all say so in their names."""
        return "compile" in self._kind(node).lower()

    def _is_a_baseline(self, reader: Input) -> bool:
        return reader.name == "baseline" and self._kind(reader.node).startswith("QuickstepBenchmark")

    def _sources_of(self, node: str) -> list[str]:
        return [source for source, _ in links_of(self._prompt[node]).values() if source in self._prompt]

    def _kind(self, node: str) -> str:
        return self._prompt.get(node, {}).get("class_type", "")

    def _class_of(self, node: str) -> object:
        return nodes.NODE_CLASS_MAPPINGS.get(self._kind(node))

    def _type_of(self, link: Link) -> str:
        """As a plain string. Some packs' wildcards are strings that equal all others."""
        types = getattr(self._class_of(link[0]), "RETURN_TYPES", ())
        return f"{types[link[1]]}" if link[1] in range(len(types)) else ""


def _reachable(starts: Iterable[str], neighbours: Callable[[str], Iterable[str]]) -> set[str]:
    found = set(pending := list(starts))
    while pending:
        new = set(neighbours(pending.pop())) - found
        found |= new
        pending += new
    return found
