"""What Quantize to int8 did to each layer, as Markdown."""

import statistics
from collections import Counter
from collections.abc import Sequence

from .layers import LayerResult


def markdown(results: Sequence[LayerResult]) -> str:
    converted = [each for each in results if each.why_kept is None]
    errors = [each.error or 0.0 for each in converted]
    share = sum(each.values for each in converted) / sum(each.values for each in results)
    reasons = Counter(each.why_kept for each in results if each.why_kept)
    lines = [
        f"{len(converted)} of {len(results)} linear layers are now int8. They hold {share:.0%} of the linear weights.",
        f"A layer's weight changed by {statistics.median(errors):.2%} at the median, and by {max(errors):.2%} at most.",
        "",
        *(f"- {count} kept in 16 bits, each because {reason}" for reason, count in reasons.items()),
        "",
        "| Layer | Error | Kept in 16 bits, because |",
        "|---|---|---|",
    ]
    for each in results:
        lines.append(f"| `{each.path}` | {'' if each.error is None else f'{each.error:.2%}'} | {each.why_kept or ''} |")
    return "\n".join(lines)
