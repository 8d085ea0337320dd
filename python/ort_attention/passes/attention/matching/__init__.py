"""Reads what a graph computes into descriptions of attention and rotation. It replaces nothing."""
