"""What concerns all replicas together: the router, the pairs, and the reports on them."""
