"""Who holds each GPU. There is one module for each `source` that a meter can be given."""
