"""What governance and operators do to the Registry, and what anyone does to the Settlement."""
