"""Where the tests find the build and the optional public reference files."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("BUILD", ROOT / "build")).resolve()
PENSTOCK = BUILD / "penstock"
DRIVERS = BUILD / "tests"
# Published configs and chat templates. Tests that read them skip when the folder is absent.
SHARED = ROOT.parent / "shared"
