"""Where a bundle's files are read from, beside what the chain says of that bundle."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from sledger.bundles.layout import MAX_FILE_BYTES, Bundle, Hour
from sledger.bundles.sources import Location, Source
from sledger.chain.contracts import Contracts
from sledger.chain.node import NodeError
from sledger.errors import InputError, UnreachableError
from sledger.protocol.codec import decode_file
from sledger.protocol.listings import PostedHour
from sledger.system.files import read_bytes

T = TypeVar("T")

# Gives a bundle's file by name, or raises.
Reader = Callable[[str], bytes]


def load(shape: type[T], read: Reader, name: str) -> T:
    return decode_file(shape, read(name), name)


class OtherHour(NamedTuple):
    """The hour before a record's, or the hour that a supplement adds to."""

    posted: PostedHour | None
    read: Reader


@dataclass(frozen=True)
class Context:
    """An hour or a batch, and the other hours of its site by their start."""

    contracts: Contracts
    bundle: Bundle
    posted: PostedHour | None
    read: Reader
    other_hour: Callable[[int], OtherHour]
    # Whether `read` should have the whole bundle, and not only what came with one record.
    whole: bool = True


def open_bundle(
    contracts: Contracts,
    source: Source | None,
    bundle: Bundle,
    folder: Path | None = None,
    beside: Path | None = None,
) -> Context:
    """Read the bundle from `folder` or the source, and other hours from the source or next to `beside`."""
    failures: list[UnreachableError] = []

    def read_patiently_once(read: Reader, name: str) -> bytes:
        # A gateway takes a minute to find that it lacks a bundle.
        if failures:
            raise failures[0]
        try:
            return read(name)
        except UnreachableError as error:
            failures.append(error)
            raise

    @cache
    def other_hour(start: int) -> OtherHour:
        hour = Hour(bundle.site, start)
        posted = find_post(contracts, hour)
        neighbour = beside.resolve().parent / hour.name if beside and not source else None
        return OtherHour(posted, partial(read_patiently_once, _reader(source, hour, posted, neighbour)))

    posted = find_post(contracts, bundle)
    return Context(contracts, bundle, posted, _reader(source, bundle, posted, folder), other_hour)


def find_post(contracts: Contracts, bundle: Bundle) -> PostedHour | None:
    return contracts.ledger.hour(*bundle) if isinstance(bundle, Hour) else contracts.ledger.batch(*bundle)


def read_post(contracts: Contracts, bundle: Bundle) -> PostedHour:
    posted = find_post(contracts, bundle)
    if posted is None:
        raise NodeError(f"The node at {contracts.node.name} lost {bundle.name} while it was read.")
    return posted


def require_source(source: Source | None) -> Source:
    if source is None:
        raise InputError("Say where to fetch from, with --bundles DIR|URL or --kubo URL.")
    return source


def _reader(source: Source | None, bundle: Bundle, posted: PostedHour | None, folder: Path | None) -> Reader:
    def read(name: str) -> bytes:
        if folder:
            return read_bytes(folder / name, MAX_FILE_BYTES)
        if posted is None:
            raise InputError(f"{bundle.name} is not posted, so it has no bundle.")
        return require_source(source).read(Location(bundle, posted.summary.cid), name)

    return read
