"""Fill a release's folder by running that release's own code: python -m tests.release.make VERSION COMMIT"""

import json
import subprocess
import sys
import tempfile
import tomllib
from contextlib import chdir
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
CHECKOUTS = ROOT / "build" / "release"


def set_up(commit):
    """Unpack the commit, and give it its own locked dependencies. Returns its folder."""
    checkout = CHECKOUTS / commit
    checkout.mkdir(parents=True, exist_ok=True)
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=checkout, check=True)
    subprocess.run(["make", "--silent", "setup"], cwd=checkout, check=True)
    return checkout


def record(folder):
    """Stored data that is there already is kept, since it is what later versions must open."""
    from tests.release import story, surface, tour

    assert surface.PACKAGE.is_relative_to(CHECKOUTS), "This is not a release's code. Give its commit."
    folder.mkdir(exist_ok=True)
    if not (folder / tour.ARCHIVE).exists():
        with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
            story.tell(folder / tour.ARCHIVE)
    taken = tour.take(folder, tour.CHAPTERS)
    assert not taken["failures"], "\n".join(taken["failures"].values())
    _write(folder / "answers.json", taken["answers"])
    _write(folder / "surface.json", surface.declared_surface() | taken["surface"])
    _write(folder / "bytecode.json", {"sha256": surface.bytecode_digests()})


def _write(path, sections):
    """One line for each entry, so that the file can be searched and compared."""

    def lines(entries):
        return ",\n".join(f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items())

    body = ",\n".join(f" {json.dumps(name)}: {{\n{lines(each)}\n }}" for name, each in sections.items())
    path.write_text(f"{{\n{body}\n}}\n")


if __name__ == "__main__":
    version, *commit = sys.argv[1:]
    if not commit:
        record(HERE / version)
    else:
        checkout = set_up(*commit)
        found = tomllib.loads((checkout / "pyproject.toml").read_text())["project"]["version"]
        assert found == version, f"That commit is version {found}."
        sys.exit(subprocess.call([checkout / ".venv/bin/python", "-m", __spec__.name, version], cwd=ROOT))
