"""Snapshots on disk. `store` and its imports need no torch, so the front process can list what is parked."""
