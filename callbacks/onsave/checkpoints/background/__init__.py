"""Saves that overlap training: tensors are copied aside while the next step runs, and written by a thread."""
