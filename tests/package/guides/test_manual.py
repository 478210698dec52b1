"""What holds for the manual as a whole."""

import re

from tests.support.docs import PAGES
from tests.support.guides import shown_commands
from tests.support.shared import ROOT


def test_manual__every_page_that_shows_a_command__is_followed_by_a_test():
    tests = [file.read_text() for file in (ROOT / "tests").rglob("test_*.py")]
    followers = "".join(text for text in tests if re.search(r"\bfollow\(", text))

    assert [page for page in PAGES if shown_commands(page) and f'"{page}"' not in followers] == []


def test_manual__every_link__leads_to_a_file_and_a_heading_that_exist():
    broken = []
    for page in {*ROOT.glob("*.md"), *PAGES.values()}:
        for target, heading in re.findall(r"]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            file = page.parent / target if target else page
            titles = re.findall(r"(?m)^#+ (.*)", file.read_text()) if heading and file.exists() else []
            anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            if not file.exists() or (heading and heading not in anchors):
                broken.append(f"{page.name}: {target}#{heading}")

    assert broken == []
