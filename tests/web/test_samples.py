import steadyrun as sr
from steadyrun.store.folder import Folder
from tests import toy
from tests.web.runs import write_sample


def test_going_back_moves_samples_aside_and_leaves_the_users_pictures(tmp_path):
    toy.run(tmp_path, steps=2).fit()
    sample = write_sample(Folder(tmp_path), 3, "text")
    (picture := sample.with_suffix(".png")).touch()
    toy.run(tmp_path, steps=2).fit()
    assert list((tmp_path / "samples").iterdir()) == [picture]
    assert (tmp_path / "aside" / "samples" / sample.name).exists()


def test_a_discarded_models_sample_does_not_come_back_from_the_mirror(tmp_path):
    copy, run = tmp_path / "copy", tmp_path / "run"
    toy.run(run, steps=4, hooks={"mirror": sr.Mirror(copy)}).fit()
    for step in (0, 3):
        write_sample(Folder(run), step, "text")
    toy.run(run, steps=5, hooks={"mirror": sr.Mirror(copy)}).fit()
    assert len(list((copy / "samples").iterdir())) == 2

    turns = iter([0])
    back = toy.on_step(6, lambda run: [run.send("rewind", step) for step in turns])
    toy.run(run, steps=8, hooks={"mirror": sr.Mirror(copy), "back": back}).fit()
    toy.run(tmp_path / "new", steps=8, hooks={"mirror": sr.Mirror(copy)}).fit()
    assert [path.name for path in (tmp_path / "new" / "samples").iterdir()] == [
        "step-00000000.jsonl"
    ]
