"""Seeded random prompts, and the trouble that may come with each."""

import itertools
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import comfy.model_management as management
import pytest
import torch
from changes import CHANGES, CLASHES, lora
from hosting import ON_GPU, SIZE, TOLERANCE, Setup, after_each_piece, conditioning, load_unet, loaded, model_file, node
from transformer_setups import TOLERANCE as BLOCK_TOLERANCE
from transformer_setups import compiled, plain_setup, sized, with_lora

# Rounding a layer's input turns the least difference before it into a whole step of that input.
_QUANTISED = 8e-2 if ON_GPU else 5e-2
_UNPACKED = 2e-3


def _load_gguf(name):
    return node("UnetLoaderGGUF", unet_name=model_file(f"diffusion_models/{name}"))


@dataclass(frozen=True)
class Kind:
    load: partial
    tolerance: float
    family: str | None = None
    """Of a transformer."""
    context: int = 768
    takes_all_changes: bool = False


KINDS = {
    "SD1.5": Kind(partial(load_unet), 2 * TOLERANCE, takes_all_changes=True),
    "SD1.5, another": Kind(partial(load_unet, "small-sd15@2"), 2 * TOLERANCE, takes_all_changes=True),
    "SD1.5 fp8": Kind(partial(load_unet, "small-sd15", "fp8_e4m3fn"), 2 * TOLERANCE),
    "SD1.5 GGUF": Kind(partial(_load_gguf, "small-sd15.gguf"), max(2 * TOLERANCE, _UNPACKED)),
    "SDXL": Kind(partial(load_unet, "small-sdxl"), 2 * TOLERANCE, context=2048),
    "Flux": Kind(partial(load_unet, "small-flux"), BLOCK_TOLERANCE, "flux"),
    "Flux fp8": Kind(partial(load_unet, "small-flux.fp8"), _QUANTISED, "flux"),
    "Flux int8": Kind(partial(load_unet, "small-flux.int8"), _QUANTISED, "flux"),
    "Flux GGUF": Kind(partial(_load_gguf, "small-flux.gguf"), max(BLOCK_TOLERANCE, _UNPACKED), "flux"),
    "Wan": Kind(partial(load_unet, "small-wan"), BLOCK_TOLERANCE, "wan"),
}
TROUBLES = {"none": 80, "cancel": 5, "unload": 5, "reload": 3, "out of memory": 3, "full disk": 2, "crash": 2}


@dataclass(frozen=True)
class Prompt:
    kind: str
    trouble: str
    moment: int
    """At which of the fast path's calls it comes."""
    changes: tuple[str, ...]
    changes_before_the_node: int
    lora: float
    size: tuple[int, int, int]
    tokens: int
    seed: int

    @classmethod
    def random(cls, chooser):
        kind = chooser.choices(list(KINDS), [1 + 2 * each.takes_all_changes for each in KINDS.values()])[0]
        possible = CHANGES if KINDS[kind].takes_all_changes else ["attention_override", "easy_cache", "cfg_1"]
        names = chooser.sample(sorted(possible), chooser.choice((0, 0, 1, 1, 2)))
        names = [name for name in names if CLASHES.get(name, set()).isdisjoint(names)]
        sides = [SIZE // 8 + 2 * chooser.randrange(3) for _ in range(2)]
        return cls(
            kind=kind,
            trouble=chooser.choices(list(TROUBLES), TROUBLES.values())[0],
            moment=chooser.randrange(4 if KINDS[kind].family else 2),
            changes=tuple(names),
            changes_before_the_node=chooser.randint(0, len(names)),
            lora=chooser.choice((0, 0, 0.5, -1.0)) if kind != "SDXL" else 0,
            size=(chooser.choice((1, 1, 1, 2)), *sides),
            tokens=chooser.choice((20, 31, 77)),
            seed=chooser.randrange(2**32),
        )

    @property
    def tolerance(self):
        """SAG thresholds an attention map, so in half precision rounding flips some pixels of its mask."""
        return 0.2 if ON_GPU and "sag" in self.changes else KINDS[self.kind].tolerance

    def setups(self, model):
        """With our node, and without."""
        family, changes = KINDS[self.kind].family, [CHANGES[name].apply for name in self.changes]
        plain = self._bare(model).but(seed=self.seed, steps=2)
        if self.lora:
            plain = (with_lora if family else lora)(plain, self.lora)
        for change in changes[: self.changes_before_the_node]:
            plain = change(plain)
        fast = compiled(plain, fullgraph=False) if family else plain.compiled()
        for change in changes[self.changes_before_the_node :]:
            fast, plain = change(fast), change(plain)
        return fast, plain

    def _bare(self, model):
        kind, (batch, height, width) = KINDS[self.kind], self.size
        if kind.family:
            setup = sized(plain_setup(kind.family, model), kind.family, height, width, self.tokens)
            return setup.but(latent_image={"samples": torch.cat([setup.latent_image["samples"]] * batch)})
        setup = Setup.of(model, kind.context).but(positive=conditioning(self.tokens, width=kind.context))
        return setup.but(latent_image={"samples": torch.zeros(batch, 4, height, width)})


_FAILURES = {
    "out of memory": lambda: torch.OutOfMemoryError("out of memory"),
    "full disk": lambda: OSError(28, "No space left on device"),
    "crash": lambda: RuntimeError("no kernel image"),
}


@contextmanager
def troubled(prompt):
    """A failure comes after the call's work, so that whatever the call has spoiled must be put right."""
    path, calls, happened = loaded("compile.runtime.fast_path").FastPath, itertools.count(), []
    usual, failures = path._run, []

    def call(*inputs):
        is_time = next(calls) == prompt.moment
        if is_time and prompt.trouble == "cancel":
            happened.append(management.interrupt_current_processing())
        if is_time and prompt.trouble in _FAILURES:
            failures.append(_FAILURES[prompt.trouble]())
            happened.append(None)
        result = usual(*inputs)
        if failures and inputs[0]._attempt.progress.name != "FOREIGN_CODE_RAN":
            raise failures.pop()
        failures.clear()
        return result

    def after_a_piece(attempt):
        if failures and attempt.progress.name == "FOREIGN_CODE_RAN":
            raise failures.pop()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(path, "_run", call)
        after_each_piece(patch, after_a_piece)
        yield happened
