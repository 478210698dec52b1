"""Readers for GPUs, PDUs, BMCs and schedulers."""
