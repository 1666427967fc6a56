from tests.durability.conftest import quick_plot, slow_machine  # noqa: F401
