"""Files, HTTP, secrets and the clock, with errors that a person can act on."""
