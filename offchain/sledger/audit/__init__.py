"""Checking records against the chain. These names are Sledger's public Python interface."""

from typing import TYPE_CHECKING

from sledger.audit.report import Check, Outcome, Report, Status
from sledger.errors import SledgerError
from sledger.protocol.verdicts import Verdict

__all__ = ["Check", "Outcome", "Report", "SledgerError", "Status", "Verdict", "Verifier"]

if TYPE_CHECKING:
    from sledger.audit.verifier import Verifier
else:
    # It brings web3, which would double the start and the memory of each of an audit's workers.
    def __getattr__(name: str) -> type:
        if name != "Verifier":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from sledger.audit.verifier import Verifier

        return Verifier
