"""Runs and checks recipes with trl: the code behind `trl sft`, `onsave train` and `onsave check`.

`hook` and `commands` are the entry points. `flags`, `older_keys` and `parsing` read the recipe, `validation` and
`storage` check it, and then `train` runs it or `check` prints its plan. Private names of trl are in `internals`.
"""
