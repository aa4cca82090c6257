import os

import pytest


def missing(reason):
    """Skip a test whose real part is not installed. CI installs them all, so there it fails instead."""
    if os.environ.get("ONSAVE_TEST_EVERYTHING"):
        pytest.fail(reason)
    pytest.skip(reason)
