"""What governance and operators do to the Registry."""
