"""Provable GPU rent.

The public names are those in the `__all__` of `sledger.audit`, `sledger.market`, `sledger.allocations` and
`sledger.errors`. Everything else is internal, and may change in any release.
"""
