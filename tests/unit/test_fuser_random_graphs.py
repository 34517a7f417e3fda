"""Seeded random graphs of views, slices, joins and writes in place give torch's results through the fuser."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from fuser.graphs import Fused, noise

SEEDS = range(*map(int, os.environ.get("QUICKSTEP_FUSER_SEEDS", "0,8").split(",")))


class RandomGraph:
    """Each method adds one tensor of shape (batch, tokens, width), or writes to one."""

    def __init__(self, seed, tensors, vector, weight):
        self.random, self.tensors, self.vector, self.weight = random.Random(seed), list(tensors), vector, weight

    def run(self):
        moves = [getattr(self, name) for name in vars(RandomGraph) if name.startswith("do_")]
        for _ in range(self.random.randint(6, 16)):
            if (result := self.random.choice(moves)(self.pick())) is not None:
                self.tensors.append(result)
        return [self.tensors[-1] * 2, *(self.pick() for _ in range(self.random.randint(0, 3)))]

    def pick(self):
        return self.random.choice(self.tensors[-3:] if self.random.random() < 0.6 else self.tensors)

    def part(self, x):
        axis = self.random.choice((0, 1, 1, 2, 2))
        unit = self.random.choice((8, 32, 32, 32, 1)) if axis == 2 else 1
        count = max(1, x.shape[axis] // unit)
        start = self.random.randrange(count)
        end = self.random.randint(start + 1, count)
        step = 2 if self.random.random() < 0.1 else 1
        return x[(*[slice(None)] * axis, slice(start * unit, end * unit, step))]

    def like(self, x):
        """A new tensor that broadcasts to `x`, computed from another."""
        other = self.pick()
        sizes = [size if size <= available else 1 for size, available in zip(x.shape, other.shape, strict=True)]
        for axis, size in enumerate(sizes):
            other = other.narrow(axis, self.random.choice((0, other.shape[axis] - size)), size)
        return torch.tanh(other)

    def do_slice(self, x):
        return self.part(x)

    def do_activation(self, x):
        return self.random.choice((F.silu, F.gelu, torch.sigmoid, torch.neg, torch.clone, torch.Tensor.contiguous))(x)

    def do_arithmetic(self, x):
        return self.random.choice((torch.add, torch.mul, torch.sub))(x, self.like(x))

    def do_modulate(self, x):
        scale = self.vector[: len(x), None, : x.shape[2]]
        return torch.addcmul(scale, x, 1 + scale) if scale.shape[::2] == x.shape[::2] else None

    def do_norm(self, x):
        norm = self.random.choice((F.layer_norm, F.rms_norm))
        size = self.random.choice([each for each in (8, 32, 48, x.shape[2]) if x.shape[2] % each == 0])
        return norm(x.unflatten(2, (-1, size)), (size,), eps=0.1).flatten(2)

    def do_join(self, x):
        axis = self.random.randrange(3)
        if x.shape[axis] > 256 or x.numel() > 2**13:
            return None
        return torch.cat(self.random.sample([x, self.like(x).expand_as(x)], 2), axis)

    def do_by_heads(self, x):
        if x.shape[2] % 32 or x.shape[2] > 256:
            return None
        heads = x.unflatten(2, (-1, 32)).transpose(1, 2)
        heads = self.random.choice(
            (heads.contiguous, lambda: heads.repeat_interleave(2, 1), lambda: heads.repeat(1, 2, 1, 1))
        )()
        return F.silu(heads).transpose(1, 2).flatten(2)

    def do_interleave(self, x):
        if x.shape[2] % 2:
            return None
        even, odd = x.unflatten(2, (-1, 2)).unbind(3)
        return torch.stack((-odd, even), 3).flatten(2)

    def do_regroup_rows(self, x):
        return self.random.choice((x.transpose(0, 1), x.reshape(1, -1, x.shape[2]), x.reshape(x.shape[1], len(x), -1)))

    def do_matmul(self, x):
        return F.linear(x, self.weight[:, : x.shape[2]]) if x.shape[2] <= self.weight.shape[1] else None

    def do_unknown(self, x):
        return self.random.choice((lambda: x.flip(1), lambda: x.softmax(2), lambda: x + x.mean(1, keepdim=True)))()

    def do_write(self, x):
        part = self.part(x)
        self.random.choice((part.add_, part.mul_, part.copy_))(self.like(part))

    def do_write_all(self, x):
        x.add_(self.like(x))

    def do_unknown_write(self, x):
        self.part(x).sin_()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_matches_torch(seed):
    def graph(image, text, vector, weight):
        return RandomGraph(seed, (text, image), vector, weight).run()

    batch, width = 1 + seed % 3, (64, 96, 288)[seed // 3 % 3]
    inputs = (noise(batch, 7, width), noise(batch, 3, width), noise(batch, 512), noise(64, 512) / 16)
    fused = Fused(graph).check(*inputs, tolerance=1e-4)
    assert fused.launches or fused.calls["aten.mul"], "the last product is a kernel, unless its width is odd"
