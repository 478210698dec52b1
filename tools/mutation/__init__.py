"""Mutation testing of the contracts. See docs/assurance/mutation-contracts.md."""
