# MOVED
# ruff: noqa
from onsave.pipeline.model_card import revision_card, score_table, with_table, _escaped
