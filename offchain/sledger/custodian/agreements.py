"""The file of agreements: which holder is billed under which ref, at what rate, from when to when."""

import secrets
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from math import inf
from pathlib import Path
from typing import Annotated, Literal, Self

import tomlkit
from pydantic import BeforeValidator, Field, model_validator

from sledger.errors import InputError
from sledger.holders import holder_id
from sledger.protocol.billing import Terms
from sledger.protocol.fields import ZERO_HASH, Hash, to_hex
from sledger.protocol.records import tenant_ref
from sledger.protocol.units import dollars
from sledger.system.config import Section, parse_toml, read_toml
from sledger.system.files import MIB, read_bytes, read_text, write_atomically
from sledger.system.typed import parse_hour, parse_rate

_MAX_BYTES = 16 * MIB

_Hour = Annotated[int, BeforeValidator(parse_hour)]


class Agreement(Section):
    """One `[[contract]]`. It covers the hours from `start` up to, and not including, `end`."""

    name: str = ""
    holders: tuple[Hash, ...] = Field(min_length=1, fail_fast=True)
    tenant_ref: Hash
    salt: Hash | None = Field(default=None, repr=False)
    rate: Annotated[int, BeforeValidator(parse_rate)]
    start: _Hour
    end: _Hour | None = None

    @model_validator(mode="after")
    def _is_billable(self) -> Self:
        if self.tenant_ref == ZERO_HASH:
            raise ValueError(
                "tenant_ref is zero, which means no tenant; make one with `sledger contract add`"
            )
        if self.end is not None and self.end <= self.start:
            raise ValueError("end is not after start; it is the first hour that is no longer billed")
        return self

    def covers(self, hour_start: int) -> bool:
        return self.start <= hour_start and (self.end is None or hour_start < self.end)


class Agreements(Section):
    version: Literal[1]
    contract: tuple[Agreement, ...] = Field(default=(), fail_fast=True)

    @model_validator(mode="after")
    def _are_unambiguous(self) -> Self:
        for one, other in self._overlapping(lambda agreement: set(agreement.holders)):
            raise ValueError(
                f"contract[{one}] and contract[{other}] bill one holder at once; end the earlier"
            )
        for one, other in self._overlapping(lambda agreement: [agreement.tenant_ref]):
            if self.contract[one].rate != self.contract[other].rate:
                raise ValueError(
                    f"contract[{one}] and contract[{other}] give one ref two rates; end the earlier"
                )
        return self

    def _overlapping(self, keys: Callable[[Agreement], Iterable[bytes]]) -> Iterable[tuple[int, int]]:
        """Each that starts while others with its key run, paired with the one of those that ends last."""
        longest: dict[bytes, tuple[float, int]] = {}
        for index, agreement in sorted(enumerate(self.contract), key=lambda each: each[1].start):
            for key in keys(agreement):
                end, running = longest.get(key, (0, index))
                if agreement.start < end:
                    yield min(running, index), max(running, index)
                longest[key] = max((end, running), (agreement.end or inf, index))

    def terms_at(self, hour_start: int) -> dict[bytes, Terms]:
        return {
            holder: Terms(agreement.tenant_ref, agreement.rate)
            for agreement in self.contract
            if agreement.covers(hour_start)
            for holder in agreement.holders
        }


def read_agreements(path: Path) -> Agreements:
    return read_toml(Agreements, path, _MAX_BYTES)


def add_agreement(
    path: Path,
    name: str,
    holders: Iterable[bytes],
    ref: bytes,
    salt: bytes,
    rate: int,
    start: int,
    end: int | None,
) -> None:
    text = read_text(path, _MAX_BYTES) if path.exists() else "version = 1\n"
    if any(agreement.name == name for agreement in parse_toml(Agreements, text, path, _MAX_BYTES).contract):
        raise InputError(f"{path}: it already has an agreement named {name!r}. Choose another name.")
    entry = {
        "name": name,
        "holders": [to_hex(holder) for holder in holders],
        "tenant_ref": to_hex(ref),
        "salt": to_hex(salt),
        "rate": str(dollars(rate)),
        "start": datetime.fromtimestamp(start, UTC),
        **({} if end is None else {"end": datetime.fromtimestamp(end, UTC)}),
    }
    _save(path, f"{text.rstrip()}\n\n{tomlkit.dumps({'contract': [entry]})}")


def end_agreement(path: Path, name: str, end: int) -> None:
    text = read_text(path, _MAX_BYTES)
    agreements = parse_toml(Agreements, text, path, _MAX_BYTES).contract
    named = [index for index, agreement in enumerate(agreements) if agreement.name == name]
    if len(named) != 1:
        raise InputError(f"{path}: {len(named)} agreements are named {name!r}. See `sledger contract list`.")
    document = tomlkit.parse(text)
    document["contract"][named[0]]["end"] = datetime.fromtimestamp(end, UTC)
    _save(path, document.as_string())


def _save(path: Path, text: str) -> None:
    try:
        parse_toml(Agreements, text, path, _MAX_BYTES)
    except InputError as error:
        raise InputError(f"{error}\nThe file is left as it was.") from None
    write_atomically(path, text.encode(), mode=0o600)


def agreement_ref(document: Path, salt: bytes) -> bytes:
    """The tenantRef that records name an agreement by."""
    return tenant_ref(salt, read_bytes(document, 256 * MIB))


def enter_agreement(
    path: Path,
    holder_key: bytes,
    document: Path,
    name: str,
    accounts: Sequence[str],
    rate: int,
    start: int,
    end: int | None,
) -> tuple[bytes, bytes]:
    """Gives its tenantRef, and the new salt that its tenant needs."""
    if not all(account.strip() for account in accounts):
        raise InputError("--account is empty. Give the account's name as the scheduler writes it.")
    holders, salt = [holder_id(holder_key, account.strip()) for account in accounts], secrets.token_bytes(32)
    add_agreement(path, name, holders, ref := agreement_ref(document, salt), salt, rate, start, end)
    return ref, salt
