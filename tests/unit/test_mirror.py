"""A tensor that Python reads from its one copy on the CPU."""

import copy
import pickle

import pytest
import torch
from comfyui_quickstep.compile.utils.mirror import mirrored


class Counted(torch.Tensor):
    """Stands for a tensor on a GPU."""

    copies = 0

    def cpu(self):
        self.copies += 1
        return self.as_subclass(torch.Tensor).clone()


@pytest.fixture
def source():
    return torch.tensor([3.0, 2.0]).as_subclass(Counted)


def test_many_reads_make_one_copy(source):
    sigmas = mirrored(source)
    assert source.copies == 0 and sigmas.shape == (2,)
    reads = [sigmas[0].item(), float(sigmas.detach().cpu()[1]), sigmas.flatten().tolist()]
    assert reads == [3.0, 2.0, [3.0, 2.0]] and source.copies == 1


@pytest.mark.parametrize(
    "double",
    [lambda each: each.mul_(2), lambda each: each[0].mul_(2), lambda each: each.data.mul_(2)],
    ids=["itself", "a view", "its data"],
)
def test_a_write_is_seen_by_later_reads(source, double):
    sigmas = mirrored(source)
    first = sigmas[0]
    assert first.item() == 3.0
    double(sigmas)
    assert first.item() == sigmas[0].item() == 6.0


def test_what_is_made_from_it_is_an_ordinary_tensor(source):
    sigmas = mirrored(source)
    sigmas.cpu().zero_()
    assert f"{sigmas[0]:.2f}" == "3.00"
    for made in (sigmas * 1, copy.deepcopy(sigmas), pickle.loads(pickle.dumps(sigmas))):
        assert type(made) is torch.Tensor and made.tolist() == [3.0, 2.0]
