"""Pages and a JSON API over an audit's index."""
