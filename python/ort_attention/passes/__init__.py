"""The rewrites, one to a folder. `pipeline` runs them in order."""
