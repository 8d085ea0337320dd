"""Finds rotary embeddings, and replaces them with our operator."""
