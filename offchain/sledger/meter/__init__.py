"""The service that samples one machine."""
