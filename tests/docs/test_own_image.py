import re
from pathlib import PurePosixPath

import pytest
import yaml

from support.apiserver import ROOT

pytestmark = pytest.mark.unit


def test_the_manuals_job_finds_its_script_in_the_manuals_image():
    page = (ROOT / "docs/install.md").read_text()
    recipe = (ROOT / "Dockerfile").read_text() + re.search(r"```dockerfile\n(.*?)```", page, re.DOTALL)[1]
    folder = PurePosixPath(re.findall(r"^WORKDIR (\S+)$", recipe, re.MULTILINE)[-1])
    copied = folder / re.findall(r"^COPY train\.py (\S+)$", recipe, re.MULTILINE)[-1]
    for text in (page, (ROOT / "README.md").read_text()):
        (container,) = map(yaml.safe_load, re.findall(r"- (\{name: trainer, .*\})", text))
        assert folder / container["command"][1] == copied
