"""The samples under `samples/`: `step-N*.jsonl` and `step-N*.txt`. Any others are the user's."""

import re

from steadyrun.base import files
from steadyrun.store.folder import Folder

NAME = re.compile(r"step-(\d{1,15})(-[\w-]*)?\.(jsonl|txt)", re.ASCII)


def set_aside(folder: Folder, *, after: int) -> None:
    """Move the samples of later steps to `aside/samples/`: their model is gone."""
    source, target = folder.samples, folder.aside / folder.samples.name

    def move() -> None:
        steps = {path: NAME.fullmatch(path.name) for path in source.glob("*") if path.is_file()}
        if later := [path for path, step in steps.items() if step and int(step[1]) > after]:
            files.make_folder(folder.aside)
            files.make_folder(target)
            for path in later:
                path.replace(target / path.name)
            files.sync(source)

    files.retry_write(move, f"move samples to {target}")
