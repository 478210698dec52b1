"""An invoiced site's business: its agreements, its invoices, and paying and collecting through the Settlement."""
