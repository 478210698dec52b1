"""Exact, reproducible reports of reserved capacity. It needs no chain and no network."""

from sledger.allocations.api import Allocations
from sledger.allocations.queries import Query
from sledger.allocations.readers.files import Reading

__all__ = ["Allocations", "Query", "Reading"]
