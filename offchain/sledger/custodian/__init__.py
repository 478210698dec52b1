"""The service that turns a site's samples into posted hours."""
