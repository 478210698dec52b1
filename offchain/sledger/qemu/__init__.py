"""A launcher that runs each workspace in a QEMU guest."""
