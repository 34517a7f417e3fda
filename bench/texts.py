"""The prompts of the race. The random tokenizers are trained on their words."""

SHORT_TEXT = "a lighthouse on a cliff at dusk"
LONG_TEXT = ", ".join([SHORT_TEXT] * 12)
