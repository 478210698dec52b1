"""A renter's way through a provider's node, from a quote to a shell."""
