"""Encoders, cores and heads, in Haiku.

Each model is written once, for every platform. `cpu/` has faster forms of a few of the functions
that they call, and a run uses such a form only while it gives the numbers of the plain function.
"""
