"""Files from the Hugging Face hub, or without it from its client's cache."""

import contextlib
import fnmatch
import re
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from steadyrun.base import console
from steadyrun.errors import BadInput, Error

SCHEME = "hf://"

_DATA_SET = re.compile(r"hf://datasets/([\w.-]+/[\w.-]+)(?:@([^/]+))?/*(.*?)/*")
_PATIENCE_SECONDS = 10.0

_silent_until = 0.0  # one command fetches several times, and should wait in vain only once


def data_set(address: str) -> Path:
    """The local copy of hf://datasets/OWNER/NAME[@REVISION][/FOLDER, FILE or PATTERN]."""
    match = _DATA_SET.fullmatch(address)
    if not match or ".." in Path(match[3]).parts:
        raise BadInput(f"Expected hf://datasets/OWNER/NAME or a path within it, not {address}.")
    name, revision, within = match.groups()
    wanted = within.replace("**/", "*") or "*"  # the client's star matches slashes too
    return snapshot(name, "dataset", [wanted, f"{wanted}/*"], revision) / within


def snapshot(
    name: str,
    kind: str,
    patterns: Sequence[str],
    revision: str | None,
    check: Callable[[list[str]], None] | None = None,
    former_names: Sequence[str] = (),
) -> Path:
    """The folder with the files that match `patterns`. `check` may refuse the list of all files."""
    import huggingface_hub as hub
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": not console.on_terminal()})  # type: ignore[no-untyped-call]

    where: dict[str, Any] = {"repo_type": kind, "revision": revision}
    with console.errors_only("huggingface_hub"):
        try:
            info = _look_up(name, where)
        except Exception as error:  # each version of the client has another HTTP library's errors
            # A copy that transformers made lacks the files that it had no need of.
            needed = [each for each in patterns if kind != "model" or "safetensors" in each]
            where |= {"allow_patterns": needed, "local_files_only": True}
            for spelled in (name, *former_names):
                with contextlib.suppress(OSError):
                    return Path(hub.snapshot_download(spelled, **where))
            raise _unavailable(name, kind, revision, error) from None
        sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
        if check:
            check(list(sizes))
        try:
            commit = info.sha
            if "config.json" in sizes:
                # As in transformers, this file names the commit: a mirror's listing can be stale.
                config = hub.hf_hub_download(name, "config.json", tqdm_class=Bar, **where)
                commit = where["revision"] = Path(config).parent.name
            missing = [
                sizes[file]
                for file in matching(list(sizes), patterns)
                if not hub.try_to_load_from_cache(name, file, revision=commit, repo_type=kind)
            ]
            if missing:
                size = f" ({console.size(sum(missing))})" if any(missing) else ""
                console.say(f"Downloading {name}{size}")
            return Path(
                hub.snapshot_download(name, allow_patterns=[*patterns], tqdm_class=Bar, **where)
            )
        except Exception as error:
            if _status(error) in (401, 403):
                raise _unavailable(name, kind, revision, error) from None
            raise Error(f"Could not download {name}: {error}\nRun the command again.") from None


def matching(files: Sequence[str], patterns: Sequence[str]) -> list[str]:
    return [file for file in files if any(fnmatch.fnmatch(file, each) for each in patterns)]


def _look_up(name: str, where: dict[str, Any]) -> Any:
    """The client's own look-up would wait for ever on a network that drops packets."""
    from huggingface_hub import repo_info

    global _silent_until
    started = time.monotonic()
    if started < _silent_until:
        raise TimeoutError
    try:
        return repo_info(name, timeout=_PATIENCE_SECONDS, files_metadata=True, **where)
    except Exception:
        if (now := time.monotonic()) - started >= _PATIENCE_SECONDS:
            _silent_until = now + 60
        raise


def _unavailable(name: str, kind: str, revision: str | None, error: Exception) -> BadInput:
    from huggingface_hub.errors import GatedRepoError

    wanted = f"{kind} {name!r}" + (f" at revision {revision}" if revision else "")
    if isinstance(error, GatedRepoError):
        return BadInput(f"The {wanted} is gated. Accept its terms on Hugging Face; set HF_TOKEN.")
    if (status := _status(error)) in (401, 403, 404):
        return BadInput(
            f"There is no folder {name}, and no {wanted} on Hugging Face. "
            "Check the spelling; for a private one, set HF_TOKEN."
        )
    cause = (
        f"answered with error {status}" if status else f"is out of reach ({type(error).__name__})"
    )
    return BadInput(
        f"There is no folder {name} and no cached copy of the {wanted}, and Hugging Face {cause}. "
        "Try again online (with HF_HUB_OFFLINE unset), or give a folder."
    )


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
