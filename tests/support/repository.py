"""A git repository of the pack as it lies, with what is not yet committed."""

import shutil
import subprocess

import pytest
from comfyui_quickstep.bench.places import PACK
from comfyui_quickstep.bench.server import copy_pack


def git(*words):
    if shutil.which("git") is None:
        pytest.skip("needs git")
    identity = ["-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    subprocess.run(["git", *identity, *map(str, words)], check=True, capture_output=True)


def make_repository(folder):
    copy_pack(folder)
    shutil.copy(PACK / ".gitignore", folder)
    git("init", folder)
    git("-C", folder, "add", ".")
    git("-C", folder, "commit", "-m", "Add the pack")
    return folder
