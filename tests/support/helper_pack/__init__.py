"""Nodes that run a test's Python inside a real prompt, and hold a prompt up until a test lets it go on."""

import time
from pathlib import Path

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
        deadline = time.monotonic() + 120
        while not Path(file).exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        return (model,)


NODE_CLASS_MAPPINGS = {"RunTestJob": RunTestJob, "WaitForFile": WaitForFile}
