"""Find a pretrained model's files, in a folder or on the Hugging Face hub. Imports no torch."""

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType

from steadyrun.base.console import errors_only
from steadyrun.base.files import expanded
from steadyrun.errors import BadInput, require
from steadyrun.readers import download
from steadyrun.readers.formats import check_file

WEIGHTS = ("model*.safetensors", "model.safetensors.index.json")

_GPT2 = "openai-community/gpt2"
# OpenAI first miscounted two of the sizes, and both names are still in use.
_SHORT_NAMES = {
    **dict.fromkeys(("gpt2", "117m", "124m"), _GPT2),
    **dict.fromkeys(("gpt2-medium", "345m", "355m"), f"{_GPT2}-medium"),
    **dict.fromkeys(("gpt2-large", "774m"), f"{_GPT2}-large"),
    **dict.fromkeys(("gpt2-xl", "1558m"), f"{_GPT2}-xl"),
    "distilgpt2": "distilbert/distilgpt2",
}
_NAME = re.compile(r"\w[\w.-]{0,95}(/\w[\w.-]{0,95})?", re.ASCII)
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_REMEDY = "Give a model's folder or its Hugging Face name."


def is_path(name: str) -> bool:
    """Whether `name` means a place on disk: one that exists, or no name the hub could have."""
    is_name = _NAME.fullmatch(name) and not re.search(r"--|\.\.|[.-](/|$)|\.git$", name)
    return not is_name or Path(name).exists()


def local_path(name: str) -> Path:
    """The place on disk that `name` means. It need not exist, but it can be looked for."""
    if not name:
        raise BadInput(f"The model's name is empty. {_REMEDY}")
    path = expanded(name)
    try:
        path.exists()
    except OSError as error:
        raise BadInput(f"Cannot read {name}: {error.strerror}. {_REMEDY}") from None
    return path


def long_name(name: str) -> str:
    """The hub's name for a model that has a short one, such as 124M."""
    return _SHORT_NAMES.get(name.lower(), name)


def fetch(
    name: str, patterns: Sequence[str], revision: str | None = None
) -> tuple[Path, str | None]:
    """The folder of a model, holding its files that match `patterns`, and its commit on the hub.

    A local folder has no commit. Without the hub, a cached copy will do. If the patterns ask for
    safetensors files, a model without any is refused.
    """
    check = functools.partial(_check_weights, name, patterns)
    if is_local := is_path(name):
        folder = local_path(name)
    else:
        # transformers caches "gpt2" under that name, which it had before it had an owner.
        full = long_name(name)
        former = [full.partition("/")[2]] if full in _SHORT_NAMES.values() else []
        folder = download.snapshot(full, "model", patterns, revision, check, former)
    if not folder.is_dir():
        problem = "is a file" if folder.exists() else "does not exist"
        raise BadInput(f"{name} {problem}. {_REMEDY}")
    try:
        files = [path.name for path in folder.iterdir() if path.is_file()]
    except OSError as error:
        raise BadInput(f"Cannot read {name}: {error.strerror}. {_REMEDY}") from None
    check(files)
    for file in download.matching(files, patterns):
        check_file(folder / file)
    return folder, None if is_local else folder.name


def import_transformers() -> ModuleType:
    return require("transformers", "hf")


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """Inside, transformers shows no progress bars and gives no advice."""
    switches = import_transformers().logging
    hook = switches.set_tqdm_hook(lambda bar, args, kw: bar(*args, **kw | {"disable": True}))
    try:
        with errors_only("transformers"):
            yield
    finally:
        switches.set_tqdm_hook(hook)


def _check_weights(name: str, patterns: Sequence[str], files: Sequence[str]) -> None:
    wanted = [pattern for pattern in patterns if pattern.endswith(".safetensors")]
    found = download.matching(files, wanted)
    if len(found) < max(map(int, re.findall(r"-of-(\d+)\.", " ".join(found))), default=0):
        raise BadInput(f"{name} lacks some of the shards of its weights. Download it again.")
    if found or not wanted:
        return
    if pickles := sorted(file for file in files if file.endswith(_PICKLES)):
        raise BadInput(
            f"{name} has its weights only as a pickle ({pickles[0]}), which can run code when it "
            "is opened. If you trust it, load it in transformers and call save_pretrained, "
            "which writes model.safetensors."
        )
    raise BadInput(f"{name} holds no model.safetensors. Give a run, or a model's folder or name.")
