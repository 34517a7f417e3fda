"""Lets a CPU take the Runner's decisions about CUDA graphs. A replay calls the function that was recorded."""

import importlib
import time
from contextlib import contextmanager

import torch

_moves = []


def note_that_memory_moved():
    """A real graph would go on reading the old addresses."""
    _moves.append(None)


@contextmanager
def replay_on_the_cpu(monkeypatch, package):
    """`package` is the name under which the pack was imported."""
    graphs, fast_path = (
        importlib.import_module(f"{package}.compile.runtime.{name}") for name in ("cuda_graphs.graphs", "fast_path")
    )
    made = []

    def capture(self, key, function, *_):
        self._recordings[key] = function, len(_moves)
        made.append(self)

    def replay(self, key, inputs):
        self._in_use.add(key)
        function, moves = self._recordings[key]
        assert moves == len(_moves), "a graph is replayed over weights that have moved"
        return function(graphs.fresh_containers(inputs))

    def warm_up(self, function, new_inputs):
        inputs = new_inputs()
        return inputs, function(inputs)

    def clear(self):
        self._recordings.clear()
        self._in_use.clear()

    monkeypatch.setattr(fast_path, "can_replay", lambda _: True)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda *_: (2**40, 2**40))
    members = {"_capture": capture, "replay": replay, "clear": clear, "warm_up": warm_up}
    for name, member in members.items():
        monkeypatch.setattr(graphs.Graphs, name, member)
    yield
    for each in made:  # The real `clear` would call the driver.
        clear(each)


@contextmanager
def replay_through_shared_tensors(monkeypatch, package):
    """As on a GPU, a replay first copies its inputs to tensors that all replays share, and takes a while."""
    graphs, slots = importlib.import_module(f"{package}.compile.runtime.cuda_graphs.graphs"), {}

    def replay(self, key, inputs):
        shared = slots.setdefault(key, graphs.same_strides(inputs))
        graphs._copy(graphs.tensors_in(shared), graphs.tensors_in(inputs))
        time.sleep(0.02)
        return direct(self, key, shared)

    with replay_on_the_cpu(monkeypatch, package):
        direct = graphs.Graphs.replay
        monkeypatch.setattr(graphs.Graphs, "replay", replay)
        yield
