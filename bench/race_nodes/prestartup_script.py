"""ComfyUI runs this before it imports torch."""

import os
import sys

if os.environ.get("QUICKSTEP_RACE_WITHOUT_TRITON"):
    sys.modules["triton"] = None  # type: ignore[assignment]
