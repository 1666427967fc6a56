from tests.durability.conftest import child, quick_plot, slow_machine  # noqa: F401
