"""Today's code opens what each release stored, carries on from it, and answers as that release did."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.release import surface, tour
from tests.release.answers import differences
from tests.release.test_surface import CHANGELOG, RELEASES


@pytest.fixture(scope="module", params=RELEASES, ids=lambda folder: folder.name)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def taken(release):
    chapters = [name for name in tour.CHAPTERS if name != "postgres" or shutil.which("initdb")]
    command = [sys.executable, "-m", tour.__name__, release.name, *chapters]
    return json.loads(subprocess.check_output(command, cwd=CHANGELOG.parent))


@pytest.mark.parametrize("chapter", tour.CHAPTERS)
def test_tour__data_of_a_release__gives_its_answers(release, taken, chapter):
    if chapter not in taken["answers"]:
        pytest.skip("PostgreSQL is not installed: there is no `initdb` on PATH")
    # One sentence is reworded inside answers whose figures are compared.
    text = (release / "answers.json").read_text().replace("Energy: 0 kWh.", "No energy was recorded.")
    released, today = json.loads(text)[chapter], taken["answers"][chapter]

    assert chapter not in taken["failures"], taken["failures"][chapter]
    assert released.keys() == today.keys()
    assert not (changed := sorted(differences(released, today))), "\n".join(changed)


def test_surface__name_of_a_release__is_kept_or_in_the_changelog(release, taken):
    released = json.loads((release / "surface.json").read_text())
    today = surface.declared_surface() | taken["surface"]

    gone = list(surface.unannounced(released, today, CHANGELOG.read_text(), release.name))

    assert not gone, "Restore these, or name each with its owner in CHANGELOG.md:\n" + "\n".join(gone)
