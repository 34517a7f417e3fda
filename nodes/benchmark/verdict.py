"""One result in one line."""

from typing import Any

from . import words
from .comparison import FASTER, NO_GAIN, SLOWER

MEASURED = "measured"
# Rounding in 16 bits adds up to a few percent over a run. Beyond this, the eye sees another picture.
_LARGE_LATENT_ERROR = 0.1


def verdict(result: dict[str, Any]) -> dict[str, str]:
    """Its `outcome`, a `headline` of a few words, and the `rest` of the line."""
    comparison = result["comparison"]
    if comparison is None:
        side = result["model"]
        rest = f"{words.number(side['step_ms']['median'])} ms a step · no Compile node, so nothing to compare"
        return {"outcome": MEASURED, "headline": f"{words.number(side['its_per_second'])} it/s", "rest": rest}
    step, total = comparison["step"], comparison["end_to_end"]
    if step["outcome"] != NO_GAIN:
        leading, parts = step, [f"per step, {gain_in_words(total).lower()} end to end"]
    elif total["outcome"] != NO_GAIN:
        leading, parts = total, ["end to end, no gain per step"]
    else:
        leading, parts = step, [f"within the noise of ±{words.percent(step['noise'])}"]
    if comparison["break_even_images"] is not None:
        parts.append(break_even(result))
    if comparison["latent_error"] is None or comparison["latent_error"] > _LARGE_LATENT_ERROR:
        parts.append("the result differs")
    return {"outcome": leading["outcome"], "headline": gain_in_words(leading), "rest": " · ".join(parts)}


def gain_in_words(gain: dict[str, Any]) -> str:
    if gain["outcome"] == FASTER:
        return f"{words.times(gain['speedup'])} as fast"
    return f"{words.times(1 / gain['speedup'])} as slow" if gain["outcome"] == SLOWER else "No gain"


def break_even(result: dict[str, Any]) -> str:
    images = result["comparison"]["break_even_images"]
    if images is None:
        return "never pays off"
    noun = "video" if (result["latent_frames"] or 1) > 1 else "image"
    return "pays off at once" if images == result["batch"] else f"pays off after {words.counted(images, noun)}"
