from tests.run.conftest import child, quick_runs  # noqa: F401
