"""Make a release's folder with that release's own code: python -m tests.release.make VERSION COMMIT"""

import json
import os
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]


def install(commit):
    """The Python of a new environment that has the commit's package and its locked dependencies."""
    folder, uv = ROOT / ".cache" / "release" / commit, Path(sys.executable).with_name("uv")
    folder.mkdir(parents=True, exist_ok=True)
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    for command, given in (
        (["tar", "-x"], archive),
        ([uv, "venv", "--quiet", "--allow-existing", "--python", sys.executable], b""),
        ([uv, "pip", "install", "--quiet", "--python", ".venv", "-r", "requirements-dev.txt", "."], b""),
    ):
        subprocess.run(command, input=given, cwd=folder, check=True)
    return folder / ".venv" / "bin" / "python"


def write_json(path, sections):
    """One line for each entry, so that the file can be searched and compared."""

    def lines(entries):
        return ",\n".join(f"  {json.dumps(name)}: {json.dumps(value)}" for name, value in entries.items())

    body = ",\n".join(f" {json.dumps(name)}: {{\n{lines(each)}\n }}" for name, each in sections.items())
    path.write_text(f"{{\n{body}\n}}\n")


def record(version):
    from importlib import metadata

    from tests.release import surface

    assert metadata.version("sledger") == version
    assert surface.PACKAGE.is_relative_to(sys.prefix), "This is not the release's code."
    folder = HERE / version
    folder.mkdir(exist_ok=True)
    write_json(folder / "surface.json", surface.declared_surface())
    write_json(folder / "bytecode.json", {"sha256": surface.bytecode_digests()})


if __name__ == "__main__":
    version, commit = sys.argv[1:]
    code = f"from tests.release.make import record; record({version!r})"
    # The release's environment has no anvil of its own.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    sys.exit(subprocess.call([install(commit), "-c", code], cwd=ROOT, env=os.environ | {"PATH": path}))
