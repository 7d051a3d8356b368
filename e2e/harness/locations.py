"""Where the harness finds and keeps things."""

import os
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
TOOLS = REPOSITORY / ".tools"
# Outside the checkout, so that a fresh clone reuses the layers that hold torch.
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "steadystep"
