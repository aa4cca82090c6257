"""Runs onsave's callbacks under axolotl, ms-swift and LLaMA-Factory, with the keys in the framework's own config.

A framework loads its `plugin` or `hook` module in every run. That module imports the framework's `run` module, and the
rest of onsave, only if the config has one of onsave's keys.
"""
