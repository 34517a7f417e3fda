"""Nodes that run a test's Python inside a real prompt, and hold a prompt up until a test lets it go on."""

import importlib
import time
from pathlib import Path

import nodes

JOBS = {}


class RunTestJob:
    RETURN_TYPES = ()
    FUNCTION = "run"
    OUTPUT_NODE = True

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"job": ("STRING", {})}}

    def run(self, job):
        JOBS.pop(job)()
        return ()


class WaitForFile:
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL", {}), "file": ("STRING", {})}}

    def run(self, model, file):
        wait_for(file)
        return (model,)


class LoadAfterFile(nodes.CheckpointLoaderSimple):
    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {**super().INPUT_TYPES()["required"], "file": ("STRING", {})}}

    def load_checkpoint(self, ckpt_name, file):
        loaded = super().load_checkpoint(ckpt_name)
        Path(file).with_suffix(".waiting").touch()
        wait_for(file)
        return loaded


class EditSeed:
    """Changes a later node through the prompt."""

    RETURN_TYPES = ("LATENT",)
    FUNCTION = "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"latent": ("LATENT", {}), "seed": ("INT", {})}, "hidden": {"prompt": "PROMPT"}}

    def run(self, latent, seed, prompt):
        prompt["sampler"]["inputs"]["seed"] = seed
        return (latent,)


class AcceptUnsteadyTimes:
    """On a busy CPU two timings seldom agree, and Quickstep then shows no gain."""

    RETURN_TYPES = ("MODEL",)
    FUNCTION = "run"

    @classmethod
    def INPUT_TYPES(cls):
        return {"required": {"model": ("MODEL", {})}}

    def run(self, model):
        pack = nodes.NODE_CLASS_MAPPINGS["QuickstepCompileUNet"].__module__.partition(".")[0]
        speedup = importlib.import_module(f"{pack}.compile.runtime.speedup")
        speedup._AGREEMENT = speedup._ACCURACY = 100.0
        importlib.import_module(f"{pack}.compile.runtime.host_trial")._LEAST_BACKLOG = 0.0
        return (model,)


def wait_for(file):
    deadline = time.monotonic() + 120
    while not Path(file).exists() and time.monotonic() < deadline:
        time.sleep(0.05)


NODE_CLASS_MAPPINGS = {
    kind.__name__: kind for kind in (RunTestJob, WaitForFile, LoadAfterFile, EditSeed, AcceptUnsteadyTimes)
}
