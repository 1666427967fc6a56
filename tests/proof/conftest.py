from tests.durability.conftest import child, quick_plot  # noqa: F401
