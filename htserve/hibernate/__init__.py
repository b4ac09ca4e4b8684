"""Snapshots on disk. Only `blobs` and `parking` need torch, so the front process can list what is parked."""
