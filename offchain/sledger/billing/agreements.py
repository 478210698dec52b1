"""The file of agreements: which holder is billed under which ref, on what terms, from when to when."""

import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from itertools import groupby, pairwise
from math import inf
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import tomlkit
from pydantic import BeforeValidator, Field, model_validator

from sledger.errors import InputError
from sledger.holders import holder_id
from sledger.protocol.billing import Terms
from sledger.protocol.fields import ZERO_HASH, Address, Hash, Id, to_hex
from sledger.protocol.invoices import Span, share_percent
from sledger.protocol.records import tenant_ref
from sledger.protocol.units import DAY, YEAR_10000, dollars
from sledger.system.config import Section, Text, parse_toml, read_toml
from sledger.system.files import MIB, read_bytes, read_text, write_atomically
from sledger.system.typed import parse_hour, parse_parts_per_million, parse_rate

# How long before its end an agreement is said to expire.
EXPIRY_NOTICE = 14 * DAY
MAX_PARTY_LENGTH = 500
DUE_DAYS = 30

_MAX_BYTES = 16 * MIB
# A misplaced decimal point is a factor of ten, and models of GPU differ by less than this from the next.
_ODD_FACTOR = 4

_Hour = Annotated[int, BeforeValidator(parse_hour)]
_Rate = Annotated[int, BeforeValidator(parse_rate)]
_Gpus = Annotated[int, Field(strict=True, ge=0, le=1_000_000)]
_Tax = Annotated[int, BeforeValidator(parse_parts_per_million)]


class _Dated(Section):
    """It covers the hours from `start` up to, and not including, `end`."""

    #: The first hour that it covers.
    start: _Hour
    #: The first hour that it does not cover. Without this, it has no end.
    end: _Hour | None = None

    @model_validator(mode="after")
    def _has_hours(self) -> Self:
        if self.end is not None and self.end <= self.start:
            raise ValueError("end is not after start; it is the first hour that is no longer billed")
        return self

    def covers(self, hour_start: int) -> bool:
        return self.start <= hour_start and (self.end is None or hour_start < self.end)


class Change(_Dated):
    """One `[[contract.change]]`. Where two cover one hour, the later in the file holds."""

    #: The new price of one GPU for one hour.
    rate: _Rate | None = None
    #: The new minimum.
    minimum_gpus: _Gpus | None = None
    #: The new rate of tax.
    tax_ppm: _Tax | None = Field(default=None, alias="tax_percent")


class Agreement(_Dated):
    """One `[[contract]]`."""

    #: The name that the `sledger contract` commands know the agreement by.
    name: str = ""
    #: The holder id of each of the tenant's scheduler accounts.
    holders: tuple[Hash, ...] = Field(min_length=1, fail_fast=True)
    #: The hash that stands for this tenant in the public records.
    tenant_ref: Hash
    #: The secret that was hashed with the agreement's document to give `tenant_ref`.
    salt: Hash | None = Field(default=None, repr=False)
    #: The price of one GPU for one hour.
    rate: _Rate
    #: The tenant pays for at least this many GPUs, on average over an invoice's period.
    minimum_gpus: _Gpus = 0
    #: The tax on the tenant's invoices.
    tax_ppm: _Tax = Field(default=0, alias="tax_percent")
    #: The machines whose owners are paid the minimum if the tenant uses nothing in a period.
    machines: tuple[Id, ...] = Field(default=(), fail_fast=True)
    #: The tenant's name and postal address, for its invoices.
    party: Annotated[Text, Field(max_length=MAX_PARTY_LENGTH)] = ""
    #: How many days the tenant has to pay an invoice.
    due_days: int = Field(default=DUE_DAYS, strict=True, ge=0, le=366)
    #: Where the tenant's refunds go.
    refund_to: Address | None = None
    #: One table for each change of terms. If two cover the same hour, the later in the file applies.
    change: tuple[Change, ...] = Field(default=(), max_length=1000, fail_fast=True)

    @model_validator(mode="after")
    def _is_billable(self) -> Self:
        if self.tenant_ref == ZERO_HASH:
            raise ValueError(
                "tenant_ref is zero, which means no tenant; make one with `sledger contract add`"
            )
        return self

    def at(self, hour_start: int, name: Literal["rate", "minimum_gpus", "tax_ppm"]) -> int:
        values = (getattr(each, name) for each in reversed(self.change) if each.covers(hour_start))
        return int(next((value for value in values if value is not None), getattr(self, name)))

    def spans(self, since: int = 0, until: int = YEAR_10000) -> Iterator[Span]:
        """Its hours in that range, cut wherever the rate or the minimum changes."""
        since, until = max(since, self.start), min(until, self.end or until)
        edges = {since, until, *(edge for each in self.change for edge in (each.start, each.end or until))}
        pieces = pairwise(sorted(edge for edge in edges if since <= edge <= until))
        for prices, run in groupby(
            pieces, lambda it: (self.at(it[0], "rate"), self.at(it[0], "minimum_gpus"))
        ):
            same = list(run)
            yield Span(same[0][0], same[-1][1], *prices)

    def repriced_by(self, other: "Agreement") -> tuple[int, int]:
        """From the first hour that the two bill differently, to the end of the last, or else zeros."""
        edges = sorted(
            {edge for each in (self, other) for span in each.spans() for edge in (span.start, span.end)}
        )
        differing = [
            (start, end)
            for start, end in pairwise(edges)
            if len({each.at(start, "rate") if each.covers(start) else None for each in (self, other)}) > 1
        ]
        return (differing[0][0], differing[-1][1]) if differing else (0, 0)


class Agreements(Section):
    version: Literal[1]
    #: One table for each agreement with a tenant.
    contract: tuple[Agreement, ...] = Field(default=(), fail_fast=True)

    @model_validator(mode="after")
    def _are_unambiguous(self) -> Self:
        for one, other in self._overlapping(lambda agreement: set(agreement.holders)):
            raise ValueError(
                f"contract[{one}] and contract[{other}] bill one account in the same hours; end the earlier"
            )
        for one, other in self._overlapping(lambda agreement: [agreement.tenant_ref]):
            pair = self.contract[one], self.contract[other]
            hours = {span.start for each in pair for span in each.spans()}
            shared = (hour for hour in hours if all(each.covers(hour) for each in pair))
            if any(pair[0].at(hour, "rate") != pair[1].at(hour, "rate") for hour in shared):
                raise ValueError(
                    f"contract[{one}] and contract[{other}] give one tenant_ref two rates; end the earlier"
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
            holder: Terms(agreement.tenant_ref, agreement.at(hour_start, "rate"))
            for agreement in self.contract
            if agreement.covers(hour_start)
            for holder in agreement.holders
        }

    def expiring(self, now: float) -> list[Agreement]:
        """Those that end soon, and leave one of their holders with no agreement."""
        return [
            each
            for each in self.contract
            if each.end and now < each.end <= now + EXPIRY_NOTICE
            if {*each.holders} - self.terms_at(each.end).keys()
        ]

    def usual_rates_unlike(self, rate: int) -> tuple[int, int] | None:
        """The lowest and the highest of the agreements' last rates, if this one is far from them."""
        rates = [*filter(None, ([*each.spans()][-1].rate_usdc_per_gpu_hour for each in self.contract))]
        is_odd = rate and rates and (rate > _ODD_FACTOR * max(rates) or _ODD_FACTOR * rate < min(rates))
        return (min(rates), max(rates)) if is_odd else None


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
    **terms: object,
) -> None:
    """`terms` are more of its fields."""
    text = read_text(path, _MAX_BYTES) if path.exists() else "version = 1\n"
    if any(agreement.name == name for agreement in parse_toml(Agreements, text, path, _MAX_BYTES).contract):
        raise InputError(
            f"{path}: it already has an agreement named {name!r}. "
            "Change that one with `sledger contract change`, or give a new one another --name."
        )
    named = {
        "name": name,
        "holders": list(map(to_hex, holders)),
        "tenant_ref": to_hex(ref),
        "salt": to_hex(salt),
    }
    entry = named | _spelled({"rate": rate, "start": start, "end": end, **terms})
    _save(path, f"{text.rstrip()}\n\n{tomlkit.dumps({'contract': [entry]})}")


def amend_agreement(
    path: Path, name: str, change: Mapping[str, object] | None = None, **terms: object
) -> Agreement:
    """Sets `terms`, and adds `change` to its changes. A field that is None is left as it is."""
    text = read_text(path, _MAX_BYTES)
    agreements = parse_toml(Agreements, text, path, _MAX_BYTES).contract
    named = [index for index, agreement in enumerate(agreements) if agreement.name == name]
    if len(named) != 1:
        raise InputError(
            f"{path}: {len(named) or 'no'} agreements are named {name!r}. See `sledger contract list`."
        )
    document = tomlkit.parse(text)
    entry = document["contract"][named[0]]
    entry.update(_spelled(terms))
    if change:
        entry["change"] = [*entry.pop("change", ()), _spelled(change)]
    return _save(path, document.as_string()).contract[named[0]]


def _spelled(fields: Mapping[str, Any]) -> dict[str, object]:
    """As the file writes them."""
    spelled: dict[str, object] = {}
    for name, value in fields.items():
        match name:
            case _ if value in (None, ()):
                pass
            case "start" | "end":
                spelled[name] = datetime.fromtimestamp(value, UTC)
            case "rate":
                spelled[name] = str(dollars(value))
            case "tax_ppm":
                spelled["tax_percent"] = str(share_percent(value))
            case _:
                spelled[name] = value
    return spelled


def _save(path: Path, text: str) -> Agreements:
    try:
        agreements = parse_toml(Agreements, text, path, _MAX_BYTES)
    except InputError as error:
        raise InputError(f"{error}\nThe file is left as it was.") from None
    write_atomically(path, text.encode(), mode=0o600)
    return agreements


def agreement_ref(document: Path, salt: bytes) -> bytes:
    """The tenantRef that records name an agreement by."""
    return tenant_ref(salt, read_bytes(document, 256 * MIB))


def enter_agreement(
    path: Path, holder_key: bytes, document: Path, name: str, accounts: Sequence[str], **terms: Any
) -> tuple[bytes, bytes]:
    """Gives its tenantRef, and the new salt that its tenant needs."""
    if not all(account.strip() for account in accounts):
        raise InputError("--account is empty. Give the account's name as the scheduler writes it.")
    holders, salt = [holder_id(holder_key, account.strip()) for account in accounts], secrets.token_bytes(32)
    add_agreement(path, name, holders, ref := agreement_ref(document, salt), salt, **terms)
    return ref, salt
