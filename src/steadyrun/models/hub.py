"""Find a pretrained model's files, in a folder or on the Hugging Face hub. Imports no torch."""

import contextlib
import itertools
import logging
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatch
from pathlib import Path
from types import ModuleType
from typing import Any

from steadyrun.base.console import on_terminal, say, size
from steadyrun.base.files import expanded
from steadyrun.errors import BadInput, Error, require
from steadyrun.readers.raw import read_head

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
_MARKERS = ("config.json", "tokenizer.json", "vocab.json", "adapter_config.json")
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_LFS_POINTER = b"version https://git-lfs"  # what a plain git clone leaves of a large file
_REMEDY = "Give a model's folder or its Hugging Face name."
_PATIENCE_SECONDS = 3.0  # for the hub's answer, if there is a cached copy to use instead
_LONGEST_WAIT_SECONDS = 30.0
_SILENCE_SECONDS = 60.0  # for which a wait that came to nothing is not repeated

_silent_until: dict[float, float] = {}  # by the length of that wait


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
    if not is_path(name):
        require("huggingface_hub.utils.logging", "hf")  # it sets its own level when imported
        with _errors_only("huggingface_hub"):
            folder = _download(long_name(name), patterns, revision)
        return folder, folder.name
    folder = local_path(name)
    if not folder.is_dir():
        problem = "is a file" if folder.exists() else "does not exist"
        raise BadInput(f"{name} {problem}. {_REMEDY}")
    try:
        files = [path.name for path in folder.iterdir() if path.is_file()]
    except OSError as error:
        raise BadInput(f"Cannot read {name}: {error.strerror}. {_REMEDY}") from None
    _check_weights(name, patterns, files)
    for path in (folder / file for file in _matching(files, patterns)):
        if read_head(path).startswith(_LFS_POINTER):
            raise BadInput(f"Cannot read {path}: it is only a pointer. Run `git lfs pull`.")
    return folder, None


def import_transformers() -> ModuleType:
    return require("transformers", "hf")


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """Inside, transformers shows no progress bars and gives no advice."""
    switches = import_transformers().logging
    hook = switches.set_tqdm_hook(lambda bar, args, kw: bar(*args, **kw | {"disable": True}))
    try:
        with _errors_only("transformers"):
            yield
    finally:
        switches.set_tqdm_hook(hook)


@contextlib.contextmanager
def _errors_only(library: str) -> Iterator[None]:
    logger = logging.getLogger(library)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def _download(name: str, patterns: Sequence[str], revision: str | None) -> Path:
    import huggingface_hub as hub
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": not on_terminal()})  # type: ignore[no-untyped-call]

    cached = _cached(name, patterns, revision)
    try:
        info = _look_up(name, revision, _PATIENCE_SECONDS if cached else _LONGEST_WAIT_SECONDS)
    except Exception as error:  # each version of the client has another HTTP library's errors
        if cached:
            return cached
        raise _unavailable(name, revision, error) from None

    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    _check_weights(name, patterns, sizes)
    missing = [
        file
        for file in _matching(sizes, patterns)
        if not isinstance(hub.try_to_load_from_cache(name, file, revision=info.sha), str)
    ]
    if missing:
        total = sum(sizes[file] for file in missing)
        say(f"Downloading {name}" + (f" ({size(total)})" if total else ""))
    elif cached := _cached(name, patterns, info.sha):
        return cached
    try:
        wanted = list(patterns)
        return Path(
            hub.snapshot_download(name, revision=revision, allow_patterns=wanted, tqdm_class=Bar)
        )
    except Exception as error:
        if _status(error) in (401, 403):
            raise _unavailable(name, revision, error) from None
        raise Error(f"Could not download {name}: {error}\nRun the command again.") from None


def _look_up(name: str, revision: str | None, timeout: float) -> Any:
    """The client's own look-up would wait for ever on a network that drops packets.

    One command fetches several times, and should wait in vain only once.
    """
    from huggingface_hub import model_info

    started = time.monotonic()
    if started < _silent_until.get(timeout, started):
        raise TimeoutError
    try:
        return model_info(name, revision=revision, timeout=timeout, files_metadata=True)
    except Exception:
        if (now := time.monotonic()) - started >= timeout:
            _silent_until[timeout] = now + _SILENCE_SECONDS
        raise


def _cached(name: str, patterns: Sequence[str], revision: str | None) -> Path | None:
    """The copy in the hub client's cache, which may lack files that nobody has needed."""
    from huggingface_hub import try_to_load_from_cache

    # transformers caches "gpt2" under that name, which it had before it had an owner.
    names = [name, name.partition("/")[2]] if name in _SHORT_NAMES.values() else [name]
    for spelled, marker in itertools.product(names, _MARKERS):
        if isinstance(found := try_to_load_from_cache(spelled, marker, revision=revision), str):
            folder = Path(found).parent
            if not _wants_weights(patterns) or _has_every_shard(folder):
                return folder
    return None


def _has_every_shard(folder: Path) -> bool:
    names = [path.stem for path in folder.glob("*.safetensors")]
    needed = [int(found[1]) for name in names if (found := re.search(r"-of-(\d+)$", name))]
    return len(names) >= max(needed, default=1)


def _unavailable(name: str, revision: str | None, error: Exception) -> BadInput:
    from huggingface_hub.errors import GatedRepoError

    wanted = f"{name!r} at revision {revision}" if revision else repr(name)
    if isinstance(error, GatedRepoError):
        return BadInput(
            f"The model {wanted} is gated. Accept its terms on Hugging Face, then set HF_TOKEN."
        )
    if _status(error) in (401, 403, 404):
        return BadInput(
            f"There is no folder {name}, and no model {wanted} on Hugging Face. "
            "Check the spelling; for a private model, set HF_TOKEN."
        )
    missing = f"There is no folder {name} and no cached copy of {wanted}"
    if status := _status(error):
        return BadInput(
            f"{missing}, and Hugging Face answered with error {status}. "
            "Try again later, or give a model's folder."
        )
    return BadInput(
        f"{missing}, and Hugging Face is out of reach ({type(error).__name__}). "
        "Go online (with HF_HUB_OFFLINE unset), or give a model's folder."
    )


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _check_weights(name: str, patterns: Sequence[str], files: Iterable[str]) -> None:
    files = list(files)
    if not _wants_weights(patterns) or _matching(_matching(files, patterns), ["*.safetensors"]):
        return
    if pickles := sorted(file for file in files if file.endswith(_PICKLES)):
        raise BadInput(
            f"{name} has its weights only as a pickle ({pickles[0]}), which can run code when it "
            "is opened. If you trust it, load it in transformers and call save_pretrained, "
            "which writes model.safetensors."
        )
    raise BadInput(f"{name} holds no model.safetensors. Give a run, or a model's folder or name.")


def _wants_weights(patterns: Sequence[str]) -> bool:
    return any(pattern.endswith(".safetensors") for pattern in patterns)


def _matching(files: Iterable[str], patterns: Sequence[str]) -> list[str]:
    return [file for file in files if any(fnmatch(file, pattern) for pattern in patterns)]
