"""The client of the Settlement, through which an invoiced site is paid."""
