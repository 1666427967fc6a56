import json

import pytest

from steadyrun.errors import BadInput
from steadyrun.recipes.qa.questions import Question, read_questions
from steadyrun.recipes.qa.settings import Columns
from tests.recipes.qa.samples import write_squad

PASSAGE = "Reddish, then red, then red."
ENTRY = {"id": "q7", "question": "Which?", "answers": [{"text": "red", "answer_start": 24}]}


def read(path, **options):
    return read_questions([str(path)], Columns(), **options)


def test_nested_json_flat_records_and_csv_give_the_same_question(tmp_path):
    nested = write_squad(tmp_path / "a.json", [{"context": PASSAGE, "qas": [ENTRY]}])
    flat, table = tmp_path / "b.jsonl", tmp_path / "c.csv"
    answers = {"text": ["red"], "answer_start": [24]}
    flat.write_text(json.dumps({**ENTRY, "context": PASSAGE, "answers": answers}))
    table.write_text(f'ID,Context,Question,Answer,answer_start\nq7,"{PASSAGE}",Which?,red,24\n')
    for path in (nested, flat, table):
        (question,) = read(path)
        assert (question.id, question.text, question.passage) == ("q7", "Which?", PASSAGE)
        assert question.locate() == (24, 27)


@pytest.mark.parametrize(
    ("answer", "claimed", "found"),
    [
        ("red", 26, (24, 27)),
        ("red", None, (14, 17)),
        ("then\nred", 0, (9, 17)),
        ("REDDISH", 0, (0, 7)),
        ("blue", 0, None),
    ],
)
def test_an_answer_is_found_near_an_offset_that_drifted(answer, claimed, found):
    assert Question("1", "", "?", PASSAGE, (answer,), claimed).locate() == found


def test_an_impossible_question_has_no_answers_whatever_it_lists(tmp_path):
    paragraph = {"context": PASSAGE, "qas": [{**ENTRY, "is_impossible": True}]}
    assert read(write_squad(tmp_path / "a.json", [paragraph]))[0].answers == ()


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({**ENTRY, "question": None}, 'question q7 needs "question"'),
        ({"id": "q7", "question": "Which?"}, 'question q7 needs "answers"'),
        ({**ENTRY, "answers": [{"answer_start": 3}]}, 'question q7 has an answer without "text"'),
        (5, 'question 1 needs "question"'),
    ],
)
def test_a_broken_question_is_named(tmp_path, entry, message):
    with pytest.raises(BadInput, match=f"a.json, {message}"):
        read(write_squad(tmp_path / "a.json", [{"context": PASSAGE, "qas": [entry]}]))


def test_a_broken_record_is_reported_with_its_line(tmp_path):
    good = json.dumps({**ENTRY, "context": PASSAGE})
    (tmp_path / "a.jsonl").write_text(f"{good}\n\n{json.dumps(ENTRY)}\n")
    with pytest.raises(BadInput, match=r'a\.jsonl:3 needs "context"'):
        read(tmp_path / "a.jsonl")


def test_questions_to_predict_need_no_answers(tmp_path):
    path = write_squad(tmp_path / "a.json", [{"context": PASSAGE, "qas": [{"question": "Who?"}]}])
    assert [(q.id, q.text) for q in read(path, answered=False)] == [("1", "Who?")]


@pytest.mark.parametrize("as_arrays", [False, True])
def test_answers_that_pandas_wrote_into_csv_are_read(tmp_path, as_arrays):
    import numpy as np
    import pandas as pd

    answers = [
        {"text": ["red", "then red"], "answer_start": [24, 19]},
        {"text": [], "answer_start": []},
    ]
    if as_arrays:  # as `datasets` hands them over
        answers = [{key: np.array(v, object) for key, v in each.items()} for each in answers]
    frame = pd.DataFrame({"context": PASSAGE, "question": "Which?", "answers": answers})
    frame.to_csv(tmp_path / "a.csv")
    frame.to_json(tmp_path / "a.json")
    for name in ("a.csv", "a.json"):
        found = [(q.answers, q.locate()) for q in read(tmp_path / name)]
        assert found == [(("red", "then red"), (24, 27)), ((), None)]


def test_an_offset_in_a_column_with_gaps_is_still_an_offset(tmp_path):
    import pandas as pd

    cells = {"context": PASSAGE, "question": "Which?", "answer": ["red", None]}
    frame = pd.DataFrame({**cells, "answer_start": [24, None]})
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_excel(tmp_path / "a.xlsx", index=False)
    (tmp_path / "a.json").write_text(json.dumps(frame.to_dict("records")))
    for name in ("a.csv", "a.xlsx", "a.json"):
        assert [(q.answers, q.locate()) for q in read(tmp_path / name)] == [
            (("red",), (24, 27)),
            ((), None),
        ]


@pytest.mark.parametrize(("yes", "no"), [(True, False), ("TRUE", "false"), (1.0, None)])
def test_a_flat_question_may_be_impossible(tmp_path, yes, no):
    record = {"context": PASSAGE, "question": "Which?", "answer": "red"}
    lines = [json.dumps({**record, "is_impossible": each}) for each in (yes, no)]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    assert [q.answers for q in read(tmp_path / "a.jsonl")] == [(), ("red",)]


def test_an_answer_in_brackets_stays_text_and_other_columns_are_named(tmp_path, capsys):
    (tmp_path / "a.csv").write_text("context,question,answer,hint\nSee note [3].,Which?,[3],x\n")
    assert read(tmp_path / "a.csv")[0].answers == ("[3]",)
    assert "answers in 'answer', not used: 'hint'; 1 question" in capsys.readouterr().err


@pytest.mark.parametrize("start", ["24", " 24.0", "2.4E+01", "２４", '"24,0"', "[24]"])
def test_an_offset_is_read_however_it_is_spelled(tmp_path, start):
    path = tmp_path / "a.csv"
    path.write_text(
        f'context,question,answer,answer_start\n"{PASSAGE}",Which?,red,{start}', "utf-8"
    )
    assert read(path)[0].locate() == (24, 27)


def test_a_doubtful_offset_and_a_row_of_totals_are_named(tmp_path, capsys):
    path, head = tmp_path / "a.csv", "context,question,answer,answer_start\n"
    for row, message in [("red,Which?,red,#REF!", "'#REF!' as"), ("Total,,,24", "neither")]:
        path.write_text(head + row)
        with pytest.raises(BadInput, match=f"a.csv:2 has {message}"):
            read(path)
    path.write_text(head + "red or red,Which?,red,")
    read(path)
    assert "a.csv:2: the answer occurs more than once" in capsys.readouterr().err
