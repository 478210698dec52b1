"""The manual's own examples, so that the tests keep them true."""

import re

from tests.support.shared import ROOT


def code_block(page, containing):
    blocks = re.findall(r"```\w*\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    return next(block for block in blocks if containing in block)
