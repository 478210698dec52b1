"""The commands that talk to a provider's node."""
