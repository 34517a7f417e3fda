"""Copies a module tree for a twin."""

from collections.abc import Callable
from types import FunctionType, MethodType
from typing import cast

from torch import nn

from ..utils.scoped import CALL

_INTERNALS = frozenset({*vars(nn.Module()), CALL}) - {"training"}


def copy_module(
    module: nn.Module,
    copy_child: Callable[[nn.Module], nn.Module],
    kind: type[nn.Module] | None = None,
    shares_weights: bool = False,
) -> nn.Module:
    """A module of the same class, or of `kind`, with the settings of `module` and without hooks or replaced methods.

    The copy has no weights, unless it `shares_weights`: then it reads them wherever `module` has them at the time.
    """
    kind = kind or type(module)
    copy = kind.__new__(kind)
    nn.Module.__init__(copy)
    for name, value in vars(module).items():
        if name not in _INTERNALS and not callable(getattr(kind, name, None)):
            vars(copy)[name] = value
    copy._modules.update({name: None if each is None else copy_child(each) for name, each in module._modules.items()})
    if shares_weights:
        vars(copy).update(_parameters=module._parameters, _buffers=module._buffers)
    return copy


def copy_attribute(module: nn.Module, copy: nn.Module, name: str) -> None:
    """Brings one setting of `copy` up to date."""
    if name in vars(module):
        vars(copy)[name] = vars(module)[name]
    else:
        vars(copy).pop(name, None)


def with_globals(method: Callable[..., object], **names: object) -> Callable[..., object]:
    """A copy of a bound method, in which these global names mean something else. The host's stays as it is."""
    assert isinstance(method, MethodType)
    usual = cast(FunctionType, method.__func__)
    scope = {**usual.__globals__, **names}
    changed = FunctionType(usual.__code__, scope, usual.__name__, usual.__defaults__, usual.__closure__)
    changed.__kwdefaults__ = usual.__kwdefaults__
    return MethodType(changed, method.__self__)
