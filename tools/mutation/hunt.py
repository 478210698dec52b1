"""Chooses which test to try on which mutant next."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count
from math import sqrt

import pytest

from .bench import Bench, module_of
from .mutants import Mutant
from .results import Results


@dataclass
class Hunt:
    bench: Bench
    results: Results
    mutants: list[Mutant]
    save: Callable[[], None]
    _shared: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    _controlled: set[str] = field(default_factory=set)

    def run(self, wanted: list[Mutant], most_tests: int) -> None:
        """In rounds, since most mutants die at once, and a change of module builds its fixtures again."""
        self._probe()
        limit = 1
        while alive := [mutant for mutant in wanted if mutant.name not in self.results.killers]:
            print(f"{len(alive)} alive. Trying up to {limit} tests on each", flush=True)
            plans: dict[str, dict[Mutant, list[str]]] = defaultdict(lambda: defaultdict(list))
            for mutant in alive:
                tried = self.results.survived.get(mutant.name, set()) & self.results.tests.keys()
                untried = [test for test in self._likeliest(mutant) if test not in tried]
                for test in untried[:limit]:
                    plans[module_of(test)][mutant].append(test)
            for module in sorted(plans, key=lambda module: ("/market/" in module, module)):
                self._try_module(module, plans[module])
            if not plans or limit >= most_tests:
                break
            limit = min(2 * limit, most_tests)

    def _probe(self) -> None:
        self.results.keep_only(set(self.bench.tests))
        for test in self.bench.tests:
            if test not in self.results.tests and (reach := self.bench.probe(test)):
                self.results.tests[test] = reach
        for test, reach in self.results.tests.items():
            for numbers in (reach.own, reach.shared):
                numbers |= self._guards_of(numbers)
            self._shared[module_of(test)] |= reach.shared
        self.save()

    def _guards_of(self, numbers: set[int]) -> set[int]:
        """A modifier that lets its own call through can still be what refuses a nested one."""
        ran = {mutant.function for mutant in self.mutants if mutant.number in numbers}
        return {each.number for each in self.mutants if each.form == "modifier" and each.function in ran}

    def _likeliest(self, mutant: Mutant) -> list[str]:
        """Favours quick tests, those named like its function, and those that killed its neighbours."""
        kills: dict[str, float] = defaultdict(float)
        misses: dict[str, float] = defaultdict(float)
        for other in (other for other in self.mutants if other.function == mutant.function):
            nearness = 1 / (1 + abs(other.line - mutant.line))
            if killer := self.results.killers.get(other.name) or self.results.hints.get(other.name):
                kills[killer] += 10**6 if other is mutant else nearness
            for test in self.results.survived.get(other.name, ()):
                misses[_family(test)] += 3 if other is mutant else nearness
        words = _words(mutant.function)

        def promise(test: str) -> float:
            reach = self.results.tests[test]
            rebuilds = mutant.number in self._shared[module_of(test)]
            cost = 0.5 + reach.seconds + rebuilds * (1 if "/market/" in test else 0.2)
            likeness = (words & _words(test.partition("__")[0])).total()
            # A call that reverts leaves little to look at.
            weight = (4 if mutant.number in reach.own else 1) / (3 if "revert" in test else 1)
            return weight * (1 + likeness + 2 * sqrt(kills[test])) / (1 + misses[_family(test)]) / cost

        tests = self.results.tests.items()
        reaching = [test for test, each in tests if mutant.number in each.own or mutant.number in each.shared]
        ranked = sorted(reaching, key=promise, reverse=True)
        # The cases of one test are much alike, so each counts for less than the one before.
        cases = defaultdict[str, Iterator[int]](lambda: count(1))
        return sorted(ranked, key=lambda test: promise(test) / next(cases[_family(test)]), reverse=True)

    def _try_module(self, module: str, plan: dict[Mutant, list[str]]) -> None:
        shared, killers = self._shared[module], {}
        for mutant in sorted(plan, key=lambda mutant: mutant.number in shared):
            for test in plan[mutant] if mutant.name not in self.results.killers else ():
                error = self.bench.failure(test, mutant.number, in_fixtures=mutant.number in shared)
                if error and not isinstance(error, pytest.skip.Exception):
                    killers[mutant.name] = test
                    break
                self.results.survived.setdefault(mutant.name, set()).add(test)
        # A session that had gone wrong would seem to kill everything.
        for control in {*killers.values()} - self._controlled | {*list(killers.values())[-1:]}:
            if error := self.bench.failure(control):
                pytest.exit(f"{control} fails with no mutant on: {error!r}", 1)
            self._controlled.add(control)
        self.results.killers |= killers
        self.save()


def _family(test: str) -> str:
    return test.partition("@")[0].partition("[")[0]


def _words(name: str) -> Counter[str]:
    return Counter(word.lower().rstrip("s") for word in re.findall(r"[A-Z]?[a-z]+", name))
