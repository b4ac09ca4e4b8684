"""What `htserve check` runs in its child processes. `findings.py` is also the front's, and stays free of torch."""
