"""Where the templates, the chart and the image recipe are: in the wheel, or in the checkout."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
ROOT = PACKAGE / "_assets" if (PACKAGE / "_assets").is_dir() else PACKAGE.parent
JOBS = ROOT / "jobs"
CHART = ROOT / "charts" / "rlk"
