"""HTTP: the routes, the three protocols, the metrics and the web page."""
