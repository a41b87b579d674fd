"""The examples in the manual, for the tests that run them."""

import re

from support.cases import ROOT


def code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.M | re.S)
