"""Wire the npm toolchain into the virtual environment, so that `.venv/bin/ape` needs no set-up."""

import json
import shutil
import sys
import sysconfig
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = Path(sys.prefix)


def link(name: Path, target: Path) -> None:
    name.parent.mkdir(exist_ok=True)
    name.unlink(missing_ok=True)
    name.symlink_to(target)


# The native programs, because their npm wrappers exit 0 on failure and orphan anvil when killed.
for tool in ("anvil", "forge"):
    link(VENV / "bin" / tool, next(ROOT.glob(f"node_modules/@foundry-rs/{tool}-*/bin/{tool}")))

# Ape downloads a compiler unless it finds one under this name in SOLCX_BINARY_PATH.
solc_version = json.loads((ROOT / "package.json").read_text())["devDependencies"]["solc"]
link(VENV / "solc" / f"solc-v{solc_version}", ROOT / "tools" / "solc.js")

# Python runs the import line of a .pth file each time it starts.
Path(sysconfig.get_path("purelib"), "sledger_toolchain.pth").write_text(
    "import os; "
    f"os.environ.setdefault('SOLCX_BINARY_PATH', {str(VENV / 'solc')!r}); "
    f"os.environ.setdefault('APE_DATA_FOLDER', {str(ROOT / '.tools' / 'ape')!r}); "
    f"os.environ['PATH'] = os.pathsep.join(dict.fromkeys([{str(VENV / 'bin')!r}, *os.get_exec_path()]))\n"
)

# Ape copies the package into contracts/.cache, and overlooks sources once contracts/ has over 500 files.
shutil.rmtree(ROOT / "node_modules/@openzeppelin/contracts/build", ignore_errors=True)
