"""What is known so far, kept between runs for as long as the contracts and the operators stay the same."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel


class Reach(BaseModel):
    """What a test did when it passed with no mutant on."""

    seconds: float
    # The mutants that could change the test, and those that could change the fixtures that it shares.
    own: set[int]
    shared: set[int]


class Results(BaseModel):
    build: str = ""
    # A test is named with the hash of its source, so an edited one counts as new.
    tests: dict[str, Reach] = {}
    killers: dict[str, str] = {}
    survived: dict[str, set[str]] = {}
    # The killers in earlier builds, which are tried first.
    hints: dict[str, str] = {}

    @classmethod
    def load(cls, path: Path, build: str) -> Self:
        saved = cls.model_validate_json(path.read_text()) if path.exists() else cls()
        return saved if saved.build == build else cls(build=build, hints=saved.hints | saved.killers)

    def save(self, path: Path) -> None:
        partial = path.with_suffix(".partial")
        partial.write_text(self.model_dump_json())
        partial.replace(path)

    def keep_only(self, tests: set[str]) -> None:
        self.hints |= self.killers
        self.tests = {test: reach for test, reach in self.tests.items() if test in tests}
        self.killers = {name: test for name, test in self.killers.items() if test in tests}
