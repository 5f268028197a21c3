"""Runs the demo and writes docs/report.png, the top of its page. Needs Chromium. Run it as `make picture`."""

import io
import tempfile
from pathlib import Path

from PIL import Image

import fedtier
from tests.report.chromium import Chromium

with tempfile.TemporaryDirectory() as folder, Chromium() as browser:
    run = fedtier.simulate(out=Path(folder, "digits")).out
    browser.visit((run / "report.html").as_uri(), width=1100)
    picture = Image.open(io.BytesIO(browser.picture(".row + .row"))).convert("RGB")
picture.quantize(256, Image.Quantize.MAXCOVERAGE).save(Path(__file__).with_name("report.png"), optimize=True)
