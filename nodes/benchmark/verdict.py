"""One result in one line."""

from typing import Any

from ...compile.status import formatting
from .comparison import FASTER, NO_GAIN, SAME_CODE, SLOWER, TOO_NOISY

MEASURED = "measured"
# Rounding in 16 bits adds up to a few percent over a run. Beyond this, the eye sees another picture.
_LARGE_LATENT_ERROR = 0.1


def verdict(result: dict[str, Any]) -> dict[str, str]:
    """Its `outcome`, a `headline` of a few words, and the `rest` of the line."""
    comparison = result["comparison"]
    if comparison is None:
        side = result["model"]
        rest = f"{formatting.number(side['step_ms']['median'])} ms a step · no Compile node, so nothing to compare"
        return {"outcome": MEASURED, "headline": f"{formatting.number(side['its_per_second'])} it/s", "rest": rest}
    step, total = comparison["step"], comparison["end_to_end"]
    if step["finding"] in (FASTER, SLOWER):
        leading, parts = step, [f"per step, {gain_in_words(total).lower()} end to end"]
    elif total["finding"] in (FASTER, SLOWER):
        leading, parts = total, [f"end to end, {gain_in_words(step).lower()} per step"]
    elif total["finding"] == SAME_CODE:
        leading, parts = total, ["ran on both sides, so any difference is noise"]
    else:
        leading = total if step["finding"] == SAME_CODE else step
        spread = f"noise of ±{formatting.percent(leading['noise'])}"
        parts = [f"within the {spread}" if leading["finding"] == NO_GAIN else f"with {spread}; try more runs"]
    if comparison["break_even_images"] is not None:
        parts.append(break_even(result))
    if comparison["latent_error"] is None or comparison["latent_error"] > _LARGE_LATENT_ERROR:
        parts.append("the result differs")
    return {"outcome": leading["finding"], "headline": gain_in_words(leading), "rest": " · ".join(parts)}


def gain_in_words(gain: dict[str, Any]) -> str:
    return {
        FASTER: f"{formatting.times(gain['speedup'])} as fast",
        SLOWER: f"{formatting.times(1 / gain['speedup'])} as slow",
        NO_GAIN: "No gain",
        TOO_NOISY: "Too noisy to tell",
        SAME_CODE: "The same code",
    }[gain["finding"]]


def break_even(result: dict[str, Any]) -> str:
    images = result["comparison"]["break_even_images"]
    if images is None:
        is_unknown = result["comparison"]["end_to_end"]["finding"] in (TOO_NOISY, SAME_CODE)
        return "these runs do not show whether that pays off" if is_unknown else "never pays off"
    noun = "video" if (result["latent_frames"] or 1) > 1 else "image"
    return "pays off at once" if images == result["batch"] else f"pays off after {formatting.counted(images, noun)}"
