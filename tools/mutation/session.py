"""Starts pytest in the throwaway project, and takes over its loop."""

import os
import tempfile
from collections.abc import Callable
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import Phase, settings

from .mutants import Mutant
from .results import Results
from .solc import Json
from .workspace import make_project, running_anvil


@dataclass(eq=False)
class _Loop:
    run: Callable[[pytest.Session], None]

    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        if session.testsfailed:
            raise session.Interrupted("the tests could not be collected")
        self.run(session)
        return True


def run_tests(
    build: Json, mutants: list[Mutant], wanted: list[Mutant], results: Results, path: Path, most_tests: int
) -> None:
    # Any failure will do: there is no need for the smallest.
    settings.register_profile("mutation", phases=[Phase.explicit, Phase.generate])
    settings.load_profile("mutation")

    with tempfile.TemporaryDirectory() as name, running_anvil(Path(name)) as anvil:
        os.environ["APE_DATA_FOLDER"] = f"{name}/ape"

        def hunt(session: pytest.Session) -> None:
            # Ape reads its folders when it is first imported.
            from tests.contracts.shortcuts import connected_to

            from .bench import Bench
            from .hunt import Hunt

            with connected_to(anvil.url):
                bench = Bench(session, anvil.log)
                try:
                    Hunt(bench, results, mutants, lambda: results.save(path)).run(wanted, most_tests)
                finally:
                    results.save(path)
                    bench.reset()

        with chdir(make_project(Path(name), build)):
            flags = ["-qq", "-s", "-p", "no:logging", "-p", "no:cacheprovider", "--disable-warnings"]
            if status := pytest.main([*flags, "tests/contracts"], plugins=[_Loop(hunt)]):
                raise SystemExit(status)
