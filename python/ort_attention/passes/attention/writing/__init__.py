"""Builds our nodes from what the matchers found, and puts them in the place of the old ones."""
