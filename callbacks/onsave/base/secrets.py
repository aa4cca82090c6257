"""Keeps tokens out of text that is shown or stored."""

import os
import re

_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{20,}")
_SIGNED_QUERY = re.compile(r"(https?://[^\s?'\"]+)\?[^\s'\"]+")  # upload URLs carry their credentials
SHORTEST_TOKEN = 8  # anything shorter occurs in ordinary text by chance


def redact(text: str) -> str:
    token = os.environ.get("HF_TOKEN", "")
    if len(token) >= SHORTEST_TOKEN:
        text = text.replace(token, "<token>")
    return _SIGNED_QUERY.sub(r"\1", _HUB_TOKEN.sub("<token>", text))
