#!/usr/bin/env bash
# Mutates a copy of sledger.protocol, and fails unless its pure tests kill 95% of the mutants.
# The diffs of the survivors are left in .cache/mutation-survivors.diff.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
bin=$root/.venv/bin
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir -p "$root/.cache" "$scratch/work"

# mutmut needs a later click than Ape allows. The protocol does not use it.
grep -v '^click==' "$root/requirements-dev.txt" >"$scratch/locked.txt"
"$bin/uv" venv --quiet --python "$bin/python" "$scratch/env"
"$bin/uv" pip install --quiet --python "$scratch/env/bin/python" --constraint "$scratch/locked.txt" \
  --requirements "$root/pyproject.toml" mutmut==3.10.0 hypothesis pytest
export PATH="$scratch/env/bin:$PATH"

cd "$scratch/work"
cp -R "$root/offchain/sledger" "$root/docs" "$root/contracts" .
mkdir -p tests/package
cp -R "$root/tests/support" "$root/tests/vectors" tests
cp -R "$root/tests/package/protocol" tests/package
# These need a chain.
rm tests/package/protocol/test_*differential.py
cat >tests/conftest.py <<'END'
from hypothesis import Phase, settings

settings.register_profile("mutants", derandomize=True, deadline=None, database=None, phases=[Phase.generate])
settings.load_profile("mutants")
END
cat >pyproject.toml <<'END'
[tool.mutmut]
source_paths = ["sledger"]
only_mutate = ["sledger/protocol/*"]
also_copy = ["docs", "contracts"]

[tool.pytest.ini_options]
pythonpath = ["."]
addopts = "--import-mode=importlib --tb=no"
END

mutmut run --max-children 1 >run.log 2>&1 || { tail -n 40 run.log; exit 1; }
mutmut export-cicd-stats >/dev/null
mutmut results | while IFS=': ' read -r name _; do mutmut show "$name"; done >"$root/.cache/mutation-survivors.diff"

# A mutant that loops for ever is caught. One that no test reaches counts against the score.
python - <<'END'
import json

with open("mutants/mutmut-cicd-stats.json") as file:
    stats = json.load(file)
dead, total = stats["killed"] + stats["timeout"], stats["total"]
print(f"{dead} of {total} mutants died ({dead / total:.1%}), {stats['timeout']} of them by timeout.")
raise SystemExit(0 if 100 * dead >= 95 * total else "That is under 95%. See .cache/mutation-survivors.diff.")
END
