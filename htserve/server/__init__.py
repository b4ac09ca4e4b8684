"""HTTP: the routes, the protocols, the metrics and the web page."""
