"""The rules of records, samples and trees. Pure: no I/O and no clock."""
