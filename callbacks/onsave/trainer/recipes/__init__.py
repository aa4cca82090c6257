"""From a recipe to a trainer with its callbacks: the one path behind `trl sft`, `onsave train` and `onsave check`."""
