"""Runs onsave's callbacks under LLaMA-Factory."""
