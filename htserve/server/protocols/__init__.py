"""A file for each protocol: its request's type, its route, and a writer of its replies."""
