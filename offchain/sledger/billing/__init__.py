"""An invoiced site's business: its agreements, its invoices, and its money in the Settlement."""
