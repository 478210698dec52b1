"""What governance and operators do to the Registry, and how any command's transactions are sent."""
