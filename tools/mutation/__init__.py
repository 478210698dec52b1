"""Mutation testing of the contracts. See docs/mutation-contracts.md."""
