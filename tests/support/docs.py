"""The manual's own examples, so that the tests keep them true."""

import re

from tests.support.shared import ROOT

PAGES = {page.name: page for page in [*(ROOT / "docs").rglob("*.md"), ROOT / "README.md"]}


def code_blocks(page):
    """Each block's language and text."""
    return re.findall(r"```(\w*)\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


def code_block(page, containing):
    return next(block for _, block in code_blocks(page) if containing in block)
