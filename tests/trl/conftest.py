from tests.support.recipes import project  # noqa: F401
