"""A provider's node: quotes, workspaces, and the shells in them."""
