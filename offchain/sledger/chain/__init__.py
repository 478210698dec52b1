"""The contracts and the keys that sign for them."""
