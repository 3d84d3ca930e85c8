"""Encoders, cores and heads, in Haiku."""
