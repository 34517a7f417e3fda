"""The error of single model calls. A set-up is given plain's inputs at every step, so no drift builds up."""

from collections.abc import Callable
from typing import Any, NamedTuple

from comfy.patcher_extension import WrappersMP
from torch import Tensor

Predict = Callable[..., Tensor]


class _Call(NamedTuple):
    noisy: Tensor
    sigma: Tensor
    denoised: Tensor


class PlainCalls:
    """Holds the calls of one plain run, in RAM."""

    def __init__(self) -> None:
        self._calls: list[_Call] = []

    def recorded(self, model: Any) -> Any:
        """A clone of `model` whose next run is kept."""

        def record(predict: Predict, noisy: Tensor, sigma: Tensor, *rest: object) -> Tensor:
            given = noisy.to("cpu", copy=True), sigma.to("cpu", copy=True)
            denoised = predict(noisy, sigma, *rest)
            self._calls.append(_Call(*given, denoised.to("cpu", copy=True)))
            return denoised

        return _wrapped(model, record)

    def repeated(self, model: Any, errors: list[float]) -> Any:
        """A clone of `model` whose next run repeats the kept calls, and adds the error of each to `errors`."""

        def repeat(predict: Predict, noisy: Tensor, sigma: Tensor, *rest: object) -> Tensor:
            if len(errors) >= len(self._calls):
                return predict(noisy, sigma, *rest)
            plain = _Call(*(each.to(noisy.device, copy=True) for each in self._calls[len(errors)]))
            # Late in a run the denoised picture is mostly its input. So the error is set against what the model adds.
            added = (plain.denoised - plain.noisy).norm().clamp_min(1e-12)
            errors.append(float((predict(plain.noisy, plain.sigma, *rest) - plain.denoised).norm() / added))
            return plain.denoised

        return _wrapped(model, repeat)


def _wrapped(model: Any, wrapper: Predict) -> Any:
    clone = model.clone()
    clone.add_wrapper_with_key(WrappersMP.PREDICT_NOISE, "quickstep_compare", wrapper)
    return clone
