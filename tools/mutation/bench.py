"""Runs single tests, again and again, inside one pytest session."""

import inspect
import io
import re
import time
from collections.abc import Generator
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import pytest
from ape import chain

from .results import Reach
from .schemata import PROBING, SWITCH
from .solc import digest


def module_of(test: str) -> str:
    return test.partition("::")[0]


class Bench:
    def __init__(self, session: pytest.Session, log: Path) -> None:
        self._session, self._log, self._read = session, log, 0
        self._items = {_name(item): item for item in session.items if isinstance(item, pytest.Function)}
        self._seen_by_fixture: dict[str, set[int]] = {}
        self._seen: set[int] = set()
        self._fixture_seconds = 0.0
        # The mutant that the shared fixtures were built with, if it could have changed them.
        self._built_with = 0
        session.config.pluginmanager.register(self)

    @property
    def tests(self) -> list[str]:
        return list(self._items)

    def failure(self, test: str, mutant: int = 0, *, in_fixtures: bool = False) -> BaseException | None:
        item, hooks = self._items[test], self._items[test].ihook
        if self._built_with != (built_with := mutant if in_fixtures else 0):
            self.reset()
            self._built_with = built_with
        self._tear_down_to(item.parent)
        # Going back to a snapshot also puts the switch back, so it is set after that.
        chain.provider.make_request("anvil_setBalance", [SWITCH, hex(mutant)])
        item._initrequest()
        try:
            with redirect_stdout(io.StringIO()):
                hooks.pytest_runtest_setup(item=item)
                hooks.pytest_runtest_call(item=item)
        except (Exception, pytest.fail.Exception, pytest.skip.Exception) as error:
            return error
        finally:
            self._tear_down_to(item.parent)
        return None

    def probe(self, test: str) -> Reach | None:
        """None if the test is skipped."""
        self._take_seen()
        self._seen, self._fixture_seconds, start = set(), 0.0, time.monotonic()
        error = self.failure(test, PROBING)
        if isinstance(error, pytest.skip.Exception):
            return None
        if error:
            pytest.exit(f"{test} fails with no mutant on: {error!r}", 1)
        shared = (self._seen_by_fixture.get(name, ()) for name in self._items[test].fixturenames)
        seconds = time.monotonic() - start - self._fixture_seconds
        return Reach(seconds=seconds, own=self._seen | self._take_seen(), shared=set().union(*shared))

    def reset(self) -> None:
        self._tear_down_to(None)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[Any]) -> Generator[None, object, object]:
        self._seen |= self._take_seen()
        start = time.monotonic()
        value = yield
        if fixturedef.scope == "function":
            self._seen_by_fixture.pop(fixturedef.argname, None)
        else:
            self._seen_by_fixture[fixturedef.argname] = self._take_seen()
            self._fixture_seconds += time.monotonic() - start
        return value

    def _tear_down_to(self, node: Any) -> None:
        self._session._setupstate.teardown_exact(node)

    def _take_seen(self) -> set[int]:
        with self._log.open("rb") as log:
            log.seek(self._read)
            lines = set(re.findall(rb"mutants ([\d ]+)", log.read()))
            self._read = log.tell()
        return {int(number) for line in lines for number in line.split()}


def _name(item: pytest.Function) -> str:
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    plain = re.sub(r" at 0x\w+", "", repr(parameters))
    return f"{item.nodeid}@{digest(inspect.getsource(item.function) + plain)[:8]}"
