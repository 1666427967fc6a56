"""A run folder or a mirror, read by the documented format alone, to judge the product by."""

import contextlib
import json
import re
from dataclasses import dataclass

import xxhash

_MANIFEST = re.compile(r"checkpoints/(step|best)-\d+\.json")
_SEAL = re.compile(rb'(\{"step": \d+, "kind".*?), "checksum": "([0-9a-f]{16})"\}')


@dataclass(frozen=True)
class Checkpoint:
    step: int
    branch: str | None
    kept: bool
    has_best: bool  # whether the best weights that it names are whole too
    files: frozenset


class Contents:
    """What is whole among `files`, which has their bytes by name."""

    def __init__(self, files):
        self.files = files
        found = _SEAL.finditer(files.get("journal.jsonl", b""))
        self.lines = {m[0] for m in found if xxhash.xxh3_64_hexdigest(m[1]) == m[2].decode()}
        self.rows = set()
        for line in files.get("metrics.jsonl", b"").splitlines():
            with contextlib.suppress(ValueError, KeyError, TypeError):
                self.rows.add(json.loads(line)["step"])
        whole = [m for name in filter(_MANIFEST.fullmatch, files) if (m := self._whole(name))]
        bests = {None, *(m["step"] for m in whole if m["kind"] == "best")}
        self.checkpoints = {
            m["step"]: Checkpoint(
                m["step"], m["branch"], m["kept"], m["best"] in bests, frozenset(m["files"])
            )
            for m in whole
            if m["kind"] == "step"
        }

    def _whole(self, name):
        body, _, seal = self.files[name].rpartition(b', "checksum": "')
        if seal != xxhash.xxh3_64_hexdigest(body).encode() + b'"}\n':
            return None
        manifest = json.loads(body + b"}")
        for file, expected in manifest["files"].items():
            content = self.files.get(f"checkpoints/{file}", b"")
            if xxhash.xxh3_128_hexdigest(content) != expected["checksum"]:
                return None
        return manifest


class Side:
    """The files under `root` in an fsspec file system."""

    def __init__(self, fs, root):
        self.fs, self.root, self._cache = fs, str(root), {}

    def read(self):
        files = {}
        for path, info in self.fs.find(self.root, detail=True).items():
            name, tag = path[len(self.root) + 1 :], info.get("ETag")
            if not name.startswith(("aside/", "inbox/", "tensorboard/", "status.json", ".lock")):
                with contextlib.suppress(FileNotFoundError):
                    files[name] = self._cache[tag] if tag in self._cache else self.fs.cat_file(path)
                    self._cache |= {tag: files[name]} if tag else {}
        return Contents(files)

    def damage(self, name, how):
        content, path = self.fs.cat_file(f"{self.root}/{name}"), f"{self.root}/{name}"
        middle = len(content) // 2
        if how == "delete" or not content:
            self.fs.rm_file(path)
        elif how == "truncate":
            self.fs.pipe_file(path, content[:middle])
        else:
            flipped = bytes([content[middle] ^ 1])
            self.fs.pipe_file(path, content[:middle] + flipped + content[middle + 1 :])
