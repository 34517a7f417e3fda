"""What we set on the host's modules lasts for one call, and only this thread meets it."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from comfyui_quickstep.compile.utils.scoped import CALL, Interceptor, attributes
from torch import nn

ONE = torch.ones(1)


@pytest.fixture
def module():
    module = nn.Identity()
    before = dict(vars(module))
    yield module
    assert vars(module) == before


@pytest.mark.parametrize("name", [CALL, "forward"])
def test_the_handler_finds_the_module_as_it_was_and_other_threads_pass_through(module, name):
    def doubled(tensor):
        assert name not in vars(module)
        return 2 * module(tensor)

    with Interceptor(module, name, doubled), ThreadPoolExecutor(1) as pool:
        assert (module(ONE), module(ONE), pool.submit(module, ONE).result()) == (2, 2, 1)
    assert module(ONE) == 1


def test_an_error_leaves_nothing_behind(module):
    with (
        pytest.raises(ZeroDivisionError),
        Interceptor(module, CALL, lambda _: 1 / 0),
        attributes(module, training=None),
    ):
        module(ONE)


def test_two_threads_may_leave_in_any_order(module):
    first, second = (Interceptor(module, CALL, lambda each, gain=gain: gain * module(each)) for gain in (2, 3))
    with ThreadPoolExecutor(1) as pool:
        first.__enter__()
        pool.submit(second.__enter__).result()
        assert (module(ONE), pool.submit(module, ONE).result()) == (2, 3)
        first.__exit__()
        assert module(ONE) == 1
        pool.submit(second.__exit__).result()


def test_other_code_may_wrap_the_method_meanwhile(module):
    with Interceptor(module, "forward", lambda tensor: 2 * tensor):
        ours = module.forward
        with mock.patch.object(module, "forward", lambda tensor: ours(tensor) + 1):
            assert module(ONE) == 3
        assert module(ONE) == 2
    assert ours(ONE) == 1
