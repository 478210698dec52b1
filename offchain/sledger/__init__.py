"""Provable GPU rent."""
