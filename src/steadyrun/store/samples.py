"""The files under `samples/`, whose names begin with the step that they were made at."""

import re

from steadyrun.base import files
from steadyrun.store.folder import Folder

_STEP = re.compile(r"step-([0-9]+)")


def set_aside(folder: Folder, *, after: int) -> None:
    """Move the samples of later steps to `aside/samples/`: their model is gone."""
    source, target = folder.path / "samples", folder.aside / "samples"

    def move() -> None:
        steps = {path: _STEP.match(path.name) for path in source.glob("step-*") if path.is_file()}
        if later := [path for path, step in steps.items() if step and int(step[1]) > after]:
            files.make_folder(folder.aside)
            files.make_folder(target)
            for path in later:
                path.replace(target / path.name)
            files.sync(source)

    files.retry_write(move, f"move samples to {target}")
