"""The market's four contracts, as Python values. Money is in base units."""
