import pytest
import torch
from torch import nn

import steadyrun as sr
from steadyrun.runtime.tensors import raw_bytes
from steadyrun.store import delta, tree
from steadyrun.store.catalog import CheckpointCatalog
from steadyrun.store.folder import Folder
from steadyrun.store.manifest import Manifest
from steadyrun.store.reader import Reader
from steadyrun.store.snapshot import Shard
from steadyrun.store.writer import Save, Writer
from tests import toy
from tests.durability import disk
from tests.support import assert_identical

ROWS = 4096


class Saves:
    """Saves tensors in a folder as a run does, and checks that each save reads back."""

    def __init__(self, path):
        self.folder, self.step = Folder(path), 0
        self.folder.describe({})
        self.start_again()

    def start_again(self):
        self.catalog, self._writer = CheckpointCatalog(self.folder), Writer(self.folder, 0, 1, bool)

    def add(self, **tensors):
        """Returns the bytes of tensors written."""
        self.step += 1
        shards = {f"model/{k}": Shard(t, 0, tuple(t.shape)) for k, t in tensors.items()}
        previous = next(reversed(self.catalog.states()), None)
        save = Save(f"{self.step:09x}", [Manifest("step", self.step)], shards, 1, previous)
        self._writer.start(save, self.catalog, copy=True)
        self._writer.wait()
        assert self._writer.committed()
        [self.last] = CheckpointCatalog(self.folder).states()
        (reader := Reader(self.folder, self.last)).verify()
        for name, shard in shards.items():
            assert raw_bytes(reader.read(name)) == raw_bytes(shard.tensor)
        return written(self.last)


def written(manifest):
    return sum(f.size for name, f in manifest.files.items() if int(name[:8]) == manifest.step)


def table(dtype=torch.float32):
    return torch.randn(ROWS, 16, generator=torch.Generator().manual_seed(0)).to(dtype)


def test_unchanged_and_tied_tensors_are_stored_once(tmp_path):
    saves, weights = Saves(tmp_path), table()
    assert saves.add(a=weights, tied=weights, b=torch.zeros(9)) < 1.01 * weights.nbytes
    assert saves.add(a=weights, tied=weights, b=torch.ones(9)) < 200


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.uint16]
)
def test_a_table_is_written_by_the_rows_whose_bits_changed(tmp_path, dtype):
    saves, weights = Saves(tmp_path), table(dtype)
    saves.add(table=weights)
    bits = weights.view(torch.uint8)
    original = bits[7].clone()
    for row in (0, 128, 255, original):  # zeros, other zeros, NaNs, and back to the base
        bits[7] = row
        assert 0 < saves.add(table=weights) < 400


def test_a_densely_trained_matrix_is_saved_without_a_look_at_the_old_one(tmp_path, monkeypatch):
    monkeypatch.delattr(Reader, "peek")
    saves, weights = Saves(tmp_path), table()
    for step in range(3):
        assert saves.add(matrix=weights + step) > weights.nbytes


def test_a_table_is_patched_by_a_start_that_did_not_write_it(tmp_path):
    saves, weights = Saves(tmp_path), table()
    saves.add(table=weights)
    saves.start_again()
    weights[7] = 0
    assert 0 < saves.add(table=weights) < 400


def test_a_table_of_zeros_costs_nothing_until_its_rows_are_touched(tmp_path):
    saves, moments = Saves(tmp_path), torch.zeros(ROWS, 16)
    assert saves.add(moments=moments) < 400
    moments[5] = -0.0
    assert 0 < saves.add(moments=moments) < 400


def test_chains_are_bounded_and_rotation_never_breaks_one(tmp_path):
    saves, weights, sizes = Saves(tmp_path), table(), []
    for row in range(2 * delta.LONGEST_CHAIN + 4):
        weights[row] += 1
        sizes.append(saves.add(table=weights))
        assert len(list(saves.folder.checkpoints.glob("*.safetensors"))) <= delta.LONGEST_CHAIN + 1
    whole = [index for index, size in enumerate(sizes) if size > weights.nbytes]
    assert whole == [0, delta.LONGEST_CHAIN + 1, 2 * delta.LONGEST_CHAIN + 2]


@pytest.mark.parametrize("kind", disk.DAMAGE)
@pytest.mark.parametrize("changed", [False, True])
@pytest.mark.parametrize("resumed", [False, True])
def test_a_save_never_builds_on_a_damaged_file(tmp_path, kind, changed, resumed):
    saves, weights = Saves(tmp_path), table()
    saves.add(table=weights)
    if resumed:
        saves.start_again()
    disk.DAMAGE[kind](saves.folder.checkpoints / next(iter(saves.last.files)))
    weights[0] += changed
    assert saves.add(table=weights) > weights.nbytes


def test_a_large_file_is_not_kept_for_one_small_tensor(tmp_path):
    saves, weights = Saves(tmp_path), table()
    saves.add(table=weights, constant=torch.ones(3))
    saves.add(table=weights + 1, constant=torch.ones(3))
    assert len(saves.last.files) == 1


@pytest.mark.slow
def test_with_nine_tenths_frozen_a_later_save_writes_only_what_trains(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(10)))
    model[:9].requires_grad_(False)
    task = sr.Task(torch.randn(40, 128), lambda model, x: model(x).square().mean())
    toy.run(tmp_path, model=model, tasks=task, steps=2, save_every=1).fit()
    later = CheckpointCatalog(Folder(tmp_path)).state_at(2)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    assert written(later) == pytest.approx(0.3 * weights, rel=0.01)  # a tenth, and two moments
    assert written(later) < 0.3 * 1.2 * weights  # of a checkpoint written whole


OPTIMIZERS = {  # with whether the gradients are sparse, and whether untouched rows stand still
    "SparseAdam": (lambda p: torch.optim.SparseAdam(p, lr=0.1), True, True),
    "Adagrad": (lambda p: torch.optim.Adagrad(p, lr=0.1), False, True),
    "SGD with momentum": (lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9), False, True),
    "sparse SGD with momentum": (lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9), True, True),
    "AdamW with decay": (lambda p: torch.optim.AdamW(p, lr=0.1, weight_decay=0.1), False, False),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_patched_checkpoints_hold_the_live_state_under_any_optimizer(tmp_path, name):
    make, sparse, still = OPTIMIZERS[name]
    task = sr.Task(torch.arange(ROWS), lambda model, rows: model(rows).square().mean())
    live = {}

    def remember(run, event):
        found = {}
        tree.split(run.model.state_dict(), "model", found)
        tree.split(run.optimizers["main"].state_dict(), "optimizer/of/main", found)
        live[event.step] = {key: bytes(raw_bytes(tensor)) for key, tensor in found.items()}

    def fit(folder, **options):
        model = nn.Embedding.from_pretrained(table(), freeze=False, sparse=sparse)
        options |= {"tasks": task, "batch_size": 4, "steps": 8, "keep": 9}
        toy.run(folder, model=model, optimizer=lambda m: make(m.parameters()), **options).fit()

    fit(tmp_path / "whole", hooks={"remember": sr.every(1, remember)})
    with pytest.raises(toy.Crash):
        fit(run := tmp_path / "run", save_every=1, crash_at=5)
    fit(run, save_every=1)
    assert_identical(run, tmp_path / "whole")
    first, *later = CheckpointCatalog(Folder(run)).states()
    assert len(later) == 8
    for manifest in later:
        reader = Reader(Folder(run), manifest)
        assert {k: bytes(raw_bytes(reader.read(k))) for k in manifest.tensors} == live[
            manifest.step
        ]
        assert (written(manifest) < written(first) / 10) == still
