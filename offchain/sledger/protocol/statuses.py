"""What an operator can log about a machine, in the order of the Solidity enum."""

STATUSES = ("in-service", "maintenance", "gpu-fault", "seal-broken", "module-replaced", "retired")
