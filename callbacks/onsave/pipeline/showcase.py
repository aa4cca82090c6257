# MOVED
# ruff: noqa
from onsave.pipeline.model_card import _SECONDS_BETWEEN_CARDS, FrontPage
