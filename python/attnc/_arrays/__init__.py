"""Graphs that run on the arrays of any library that speaks DLPack."""
