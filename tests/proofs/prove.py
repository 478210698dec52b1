"""Runs the Halmos proofs, and fails on anything short of a proof. See docs/assurance/proofs.md."""

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import selfcheck
from mutants import MUTANTS, TREE

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
STAGE = ROOT / ".cache/proofs/stage"
PROPERTY = re.compile(r"check_([A-Z]\d+)_\w+")
# Halmos's exit codes for one test.
PASSED, REFUTED = 0, 1
# Halmos cannot run the SHA-256 precompile. Tree.t.sol puts an ideal hash at the other address.
IDEAL_HASH = (TREE, "staticcall(gas(), 0x02,", "staticcall(gas(), 0x5256,")


def stage(numbers, *edits):
    """Copies the sources, so that no edit touches the checkout."""
    for folder in ("contracts", "tests/proofs"):
        shutil.rmtree(STAGE / folder, ignore_errors=True)
        shutil.copytree(ROOT / folder, STAGE / folder, ignore=shutil.ignore_patterns(".*"))
    # Compiling takes longer than most proofs do.
    for path in (STAGE / "tests/proofs").glob("*.t.sol"):
        if set(PROPERTY.findall(path.read_text())).isdisjoint(numbers):
            path.unlink()
    shutil.copy(ROOT / "foundry.toml", STAGE)
    for name in ("node_modules", "tools"):
        (STAGE / name).unlink(missing_ok=True)
        (STAGE / name).symlink_to(ROOT / name)
    for name, old, new in (IDEAL_HASH, *edits):
        path = STAGE / "contracts" / name
        source = path.read_text()
        if source.count(old) != 1:
            sys.exit(f"contracts/{name} must hold {old!r} exactly once. Update tests/proofs.")
        path.write_text(source.replace(old, new))


def halmos(numbers, log, *, probe=False):
    """Each property's result. One that did not run has none."""
    report = STAGE / "report.json"
    report.unlink(missing_ok=True)
    solver = shlex.join([sys.executable, "-S", str(STAGE / "tests/proofs/solver.py")])
    command = [
        *(sys.executable, "-m", "halmos", "--no-status", "--early-exit"),
        *("--match-test", f"({'|'.join(numbers)})_"),
        *("--forge-build-out", ".cache/proofs/out", "--json-output", report),
        *("--panic-error-codes", "*"),
        # With a command of our own, Halmos downloads no solver.
        *("--solver-command", solver, "--solver-threads", "1"),
    ]
    environment = os.environ | {"FOUNDRY_PROFILE": "proofs", "SLEDGER_PROBE": str(probe).lower()}
    with (STAGE.parent / log).open("w") as output:
        subprocess.run(command, cwd=STAGE, env=environment, stdout=output, stderr=output)
    if not report.exists():
        sys.exit((STAGE.parent / log).read_text())
    suites = json.loads(report.read_text())["test_results"].values()
    results = [(PROPERTY.match(result["name"])[1], result) for suite in suites for result in suite]
    if len(dict(results)) != len(results):
        sys.exit("An old build holds a property that has since moved. Remove .cache/proofs.")
    return dict(results)


def refuted(result):
    return bool(result) and result["exitcode"] == REFUTED and any(m["is_valid"] for m in result["models"])


def fault(result, probed):
    if refuted(result):
        return "counterexample"
    if not result or result["exitcode"] != PASSED:
        return "timeout or error"
    # Halmos only warns of this.
    if result["num_bounded_loops"]:
        return "loop bound reached"
    return None if refuted(probed) else "no input found that meets the assumptions"


def prove(names):
    stage(names)
    results = halmos(names, "proofs.log")
    probes = halmos(names, "probes.log", probe=True)
    faults = {number: fault(results.get(number), probes.get(number)) for number in names}
    if any(faults.values()):
        print((STAGE.parent / "proofs.log").read_text())
    for number, name in names.items():
        print(f"{name}: {f'NOT PROVED, {faults[number]}' if faults[number] else 'proved'}")
    return not any(faults.values())


def find_mutants(names):
    selfcheck.check()
    missed = set(names) - {number for number, *_ in MUTANTS}
    for number in sorted(missed):
        print(f"{number}: NO MUTANT")
    for number, name, old, new in MUTANTS:
        if number in names:
            stage([number], (name, old, new))
            found = refuted(halmos([number], f"mutant-{number}.log").get(number))
            print(f"{number}: {'found' if found else 'MISSED'} {old!r} -> {new!r}", flush=True)
            if not found:
                missed.add(number)
    return not missed


def main():
    sources = "".join(path.read_text() for path in sorted(HERE.glob("*.t.sol")))
    matches = list(PROPERTY.finditer(sources))
    names = {match[1]: match[0] for match in matches}
    if len(names) != len(matches):
        sys.exit("Two properties have one number.")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("numbers", nargs="*", help="properties, such as R1 (default: all)")
    parser.add_argument("--mutants", action="store_true", help="show that each proof can fail")
    arguments = parser.parse_args()
    if unknown := set(arguments.numbers) - set(names):
        parser.error(f"no such property: {', '.join(sorted(unknown))}")
    chosen = {number: names[number] for number in arguments.numbers or names}

    started = time.monotonic()
    good = find_mutants(chosen) if arguments.mutants else prove(chosen)
    print(f"Took {time.monotonic() - started:.0f} s. The logs are in {STAGE.parent.relative_to(ROOT)}.")
    return 0 if good else 1


if __name__ == "__main__":
    sys.exit(main())
