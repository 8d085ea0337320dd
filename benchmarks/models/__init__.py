"""The rows of whole encoders, and their contenders."""
