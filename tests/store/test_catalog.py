import sys

from steadyrun.store.catalog import CheckpointCatalog
from steadyrun.store.folder import Folder
from steadyrun.store.manifest import Manifest


def calls_in_a_save(path, kept):
    """A measure of work that does not depend on the machine."""
    path.mkdir()
    (folder := Folder(path)).describe({})
    for step in range(kept):
        for manifest in Manifest("step", step, best=step, kept=True), Manifest("best", step):
            (folder.checkpoints / manifest.name).write_bytes(manifest.to_bytes())
    catalog, calls = CheckpointCatalog(folder), []
    sys.setprofile(lambda *event: calls.append(None))
    try:
        catalog.commit(Manifest("step", kept))
        catalog.rotate(2)
    finally:
        sys.setprofile(None)
    assert len(catalog.states()) == kept + 1
    return len(calls)


def test_the_work_of_a_save_grows_no_faster_than_the_number_of_kept_checkpoints(tmp_path):
    assert calls_in_a_save(tmp_path / "many", 900) <= 9 * calls_in_a_save(tmp_path / "few", 100)
