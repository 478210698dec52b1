"""Checking records against the chain. These names are Sledger's public Python interface."""

from sledger.audit.report import Check, Outcome, Report, Status
from sledger.audit.verifier import Verifier
from sledger.errors import SledgerError
from sledger.protocol.verdicts import Verdict

__all__ = ["Check", "Outcome", "Report", "SledgerError", "Status", "Verdict", "Verifier"]
