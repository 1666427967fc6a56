import pytest

from steadyrun.recipes.qa.metrics import squad_scores


@pytest.mark.parametrize(
    ("answer", "references", "exact", "f1"),
    [
        ("The  Denver Broncos!", ["denver broncos"], 100, 100),
        ("Broncos", ["Panthers", "Denver Broncos"], 0, 200 / 3),
        ("red red blue", ["red green"], 0, 40),
        ("theatre", ["atre"], 0, 0),
        ("", ["the"], 0, 0),
        ("", [], 100, 100),
        ("the", [], 0, 0),
    ],
)
def test_scores_follow_squads_normalisation(answer, references, exact, f1):
    assert squad_scores([answer], [references]) == pytest.approx({"exact_match": exact, "f1": f1})
