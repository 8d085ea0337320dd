"""Finds attention by what a graph computes, and replaces it with our operators."""
