"""The runner. Start reading at `loop.py`."""
