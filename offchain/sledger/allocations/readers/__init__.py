"""Reads a file of any kind into facts. Its content says what kind it is."""
