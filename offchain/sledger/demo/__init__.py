"""A simulated site, run by the real meter and custodian."""
