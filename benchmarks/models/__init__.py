"""The rows of whole models, and their contenders."""
