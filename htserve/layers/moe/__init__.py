"""The mixture of experts: the router, the experts' products, and the sublayer that joins them."""
