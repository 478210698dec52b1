"""Verifying records, auditing sites, and statements. These names are Sledger's public Python interface."""

from importlib import import_module
from typing import TYPE_CHECKING

from sledger.audit.report import Check, Finding, Level, Outcome, Report, Status
from sledger.errors import SledgerError
from sledger.protocol.records import tenant_ref
from sledger.protocol.verdicts import Verdict

__all__ = [
    "Check",
    "Finding",
    "Level",
    "MachineStatement",
    "Outcome",
    "Report",
    "SiteAudit",
    "SledgerError",
    "Status",
    "TenantStatement",
    "Verdict",
    "Verifier",
    "audit_site",
    "tenant_ref",
]

if TYPE_CHECKING:
    from sledger.audit.site import SiteAudit, audit_site
    from sledger.audit.statements import MachineStatement, TenantStatement
    from sledger.audit.verifier import Verifier
else:
    # The rest bring web3, which would double the start and the memory of each of an audit's workers.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{'verifier' if name == 'Verifier' else 'site'}"), name)
