"""Run `python -m epd_operator.crdgen` in a checkout to write the files that are generated from the models."""

import sys

from epd_operator.crdgen import CHART_FILE, files

if len(sys.argv) > 1 or not CHART_FILE.parent.is_dir():
    sys.exit(__doc__)
for path, text in files().items():
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, encoding="utf-8")
