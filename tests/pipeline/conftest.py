import pytest

from tests.support.rig import Rig


@pytest.fixture
def rig(out):
    return lambda **keys: Rig(out, **keys)
