from tests.support.projects import lighteval, offline_lighteval, project, tasks  # noqa: F401
