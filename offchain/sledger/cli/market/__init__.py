"""The commands of renters, providers and keepers."""
