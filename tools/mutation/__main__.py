"""Run from the checkout's root: `.venv/bin/python -m tools.mutation`."""

import re

import click

from . import schemata, solc
from .mutants import find_mutants
from .report import explained, report
from .results import Results
from .session import run_tests


@click.command()
@click.option("--only", default="", metavar="REGEX", help="Try and score only the mutants whose names match.")
@click.option("--most-tests", default=1024, help="Stop after the round that tries this many tests on each.")
@click.option("--explained", "with_explained", is_flag=True, help="Try the explained survivors too.")
@click.option("--fresh", is_flag=True, help="Forget earlier results, as after a change to a test's helpers.")
@click.option("--report", "only_report", is_flag=True, help="Run no tests.")
def main(only: str, most_tests: int, with_explained: bool, fresh: bool, only_report: bool) -> None:
    """Try the contracts' tests on each mutant that they have not yet killed."""
    sources = solc.read_sources()
    found = find_mutants(sources, solc.checked(solc.analyse(sources)))
    mutants = schemata.compilable(sources, found)
    print(f"{len(mutants)} mutants, and {len(found) - len(mutants)} that do not compile", flush=True)
    chosen = [mutant for mutant in mutants if re.search(only, mutant.name)]
    if not chosen:
        raise click.BadParameter("no mutant's name matches it. Try ^Ledger.", param_hint="--only")

    woven = schemata.weave(sources, mutants)
    path, build = solc.CACHE.resolve() / "results.json", solc.digest(repr(woven))
    results = Results.load(path, build)
    if fresh:
        results = Results(build=build, hints=results.hints | results.killers)
    if not only_report:
        spared = set() if with_explained else explained()
        wanted = [mutant for mutant in chosen if mutant.name not in spared]
        run_tests(solc.checked(solc.build(woven)), mutants, wanted, results, path, most_tests)
    raise SystemExit(0 if report(mutants, chosen, results) else 1)


main()
