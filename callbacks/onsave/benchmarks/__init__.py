"""Defines benchmarks: the catalogue, the recipe's entries, and the job that each of them becomes."""
