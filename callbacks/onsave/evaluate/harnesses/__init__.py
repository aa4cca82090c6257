"""Evaluation harnesses. Each runs as a subprocess, in a Python interpreter that may not have onsave installed.

The modules here write a harness's config and read its results. Those in `scripts/` run in its interpreter.
"""
