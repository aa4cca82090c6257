"""Readers and writers of checkpoint files, one module a format.

Only `with_torch` imports torch when it is imported. No reader runs code from a pickle.
"""
