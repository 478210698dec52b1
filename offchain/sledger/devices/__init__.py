"""Readers for GPUs, PDUs and the scheduler."""
