"""The messages that Sledger's programs send each other. No I/O and no clock."""
