"""Prints the score, and holds the survivors to the list of those that are explained."""

import tomllib
from pathlib import Path, PurePosixPath

from .mutants import Mutant
from .results import Results

TARGET = 0.95
_EXPLAINED = Path(__file__).with_name("survivors.toml")


def explained() -> set[str]:
    groups = tomllib.loads(_EXPLAINED.read_text()).get("group", [])
    return {name for group in groups for name in group["mutants"]}


def report(mutants: list[Mutant], chosen: list[Mutant], results: Results) -> bool:
    """Whether the chosen mutants meet the target, and exactly the survivors are explained."""
    known, names = explained(), {mutant.name for mutant in mutants}
    alive = [mutant for mutant in chosen if mutant.name not in results.killers]
    unexplained = [mutant for mutant in alive if mutant.name not in known]
    stale = sorted(name for name in known if name in results.killers or name not in names)
    for mutant in unexplained:
        print(f"Alive, {_progress(mutant, results)}, line {mutant.line}: {mutant.name}")
    for name in stale:
        print(f"Explained, but no survivor: {name}")

    print("\n| Contract | Mutants | Killed | Alive | Score |\n|---|--:|--:|--:|--:|")
    for file in dict.fromkeys(mutant.file for mutant in chosen):
        _print_row(PurePosixPath(file).stem, [mutant for mutant in chosen if mutant.file == file], results)
    _print_row("All", chosen, results)
    return len(alive) <= (1 - TARGET) * len(chosen) and not unexplained and not stale


def _progress(mutant: Mutant, results: Results) -> str:
    reaching = {test for test, reach in results.tests.items() if mutant.number in reach.own | reach.shared}
    return f"{len(reaching & results.survived.get(mutant.name, set()))} of {len(reaching)} tests tried"


def _print_row(title: str, mutants: list[Mutant], results: Results) -> None:
    total, killed = len(mutants), sum(mutant.name in results.killers for mutant in mutants)
    print(f"| {title} | {total} | {killed} | {total - killed} | {1000 * killed // total / 10}% |")
