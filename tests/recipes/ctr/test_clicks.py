import json
import math
import pickle
import tracemalloc

import numpy as np
import pytest

from steadyrun.errors import BadInput
from steadyrun.recipes.ctr import cells
from steadyrun.recipes.ctr.clicks import load_clicks
from steadyrun.recipes.ctr.columns import choose_columns, open_table, read_records
from steadyrun.recipes.ctr.settings import Train
from tests.recipes.ctr.samples import write_criteo, write_shop


def load(path, like=None, **flags):
    settings = Train(**flags)
    return load_clicks([str(path)], choose_columns(like or path, settings), settings)


def test_criteos_layout_is_known_even_where_a_code_is_all_digits(tmp_path):
    columns = choose_columns(write_criteo(tmp_path / "train.txt"), Train())
    assert (columns.label, len(columns.numbers), len(columns.categories)) == ("1", 13, 26)


def test_criteos_test_file_has_no_label_column(tmp_path):
    train, test = write_criteo(tmp_path / "a"), write_criteo(tmp_path / "b", labelled=False)
    table = open_table(test, Train())
    ((_, records),) = read_records(table, choose_columns(train, Train()), Train(), labelled=False)
    assert (records["codes"] == load(train).sample(50)["codes"]).all()
    with pytest.raises(BadInput, match="39 columns"):
        load(test, like=train)


def test_roles_come_from_names_and_values_unless_flags_give_them(tmp_path):
    path = write_shop(tmp_path / "a.csv")
    found = choose_columns(path, Train())
    assert (found.label, found.numbers) == ("clicked", ["price"])
    assert found.categories == ["user_id", "city"]
    told = choose_columns(path, Train(numbers=("USER_ID",), ignore=("city,4",)))
    assert (told.numbers, told.categories) == (["user_id"], [])


def test_csv_and_json_with_columns_in_another_order_give_the_same_records(tmp_path):
    table, records = tmp_path / "a.csv", tmp_path / "b.jsonl"
    table.write_text("click,shop_id,price,new\n1,7.0,2.5,TRUE\n0,,n/a,FALSE\n")
    rows = [
        {"new": True, "price": 2.5, "shop_id": 7, "click": True},
        {"new": False, "price": None, "shop_id": None, "click": False},
    ]
    records.write_text("\n".join(map(json.dumps, rows)))
    assert load(records, like=table).fingerprint == load(table).fingerprint


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("r,1,Oslo,cheap,1", "'cheap' in column price is not a finite number"),
        ("r,1,Oslo,1e999,1", "'1e999' in column price is not a finite number"),
        ('r,1,Oslo,"1,500",1', "'1,500' in column price needs its decimal mark"),
        ("r,1,Oslo,3,2", "'2' in column clicked is not a label"),
        ("r,1,Oslo,3,", "'' in column clicked is not a label"),
    ],
)
def test_a_bad_cell_is_reported_with_its_file_and_line(tmp_path, row, message):
    path = write_shop(tmp_path / "a.csv", 30)
    path.write_text(path.read_text() + row)
    with pytest.raises(BadInput, match=f"a.csv:32: {message}"):
        load(path)


@pytest.mark.parametrize(
    ("cell", "decimal", "value"),
    [
        ("1.234,5", "comma", 1234.5),
        ("$1,234.5", "point", 1234.5),
        ("−３", None, -3),
        (0.5, "comma", 0.5),
    ],
)
def test_numbers_are_read_as_people_write_them(cell, decimal, value):
    assert cells.number(cell, decimal) == math.copysign(math.log1p(abs(value)), value)


def test_points_that_may_count_thousands_are_not_guessed_at(tmp_path):
    (path := tmp_path / "a.csv").write_text("click;views\n1;7\n0;1.382\n0;4.096\n1;12.000\n")
    with pytest.raises(BadInput, match=r"a\.csv:3: .* --decimal"):
        load(path)
    assert load(path, decimal="comma")[1]["numbers"][0] == pytest.approx(math.log1p(1382))


def test_the_hash_of_a_category_never_changes():
    assert [cells.category(cell) for cell in ("", "a")] == [0x02CC5D05, 0x550D7456]


def test_the_cache_is_used_again_and_rebuilt_if_damaged(tmp_path, capsys):
    first = load(path := write_shop(tmp_path / "a.csv"))
    content, written = first.path.read_bytes(), first.path.stat().st_ino
    assert load(path).path.stat().st_ino == written
    for at in (0, len(content) - 20, len(content) - 3):
        first.path.write_bytes(content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
        assert load(path).path.read_bytes() == content
        assert "damaged" in capsys.readouterr().err


def test_the_account_is_given_from_the_cache_too(tmp_path, capsys):
    (path := tmp_path / "a.csv").write_text("Export\n\nclick,city\n1,Oslo\n0,Lima\n")
    for _ in range(2):
        load(path)
        assert "2 rows; left out: 1 row above the header" in capsys.readouterr().err


def test_blank_columns_left_of_the_table_are_not_read(tmp_path):
    (path := tmp_path / "a.csv").write_text(",,click,city\n,,1,Oslo\n,,0,Lima\n")
    assert choose_columns(path, Train()).categories == ["city"]


def test_memory_does_not_grow_with_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr("steadyrun.readers.limits.PIECE", 4096)
    monkeypatch.setattr("steadyrun.base.files._BLOCK", 4096)
    monkeypatch.setattr("steadyrun.recipes.ctr.columns._CHUNK", 100)
    columns, peaks = None, []
    for rows in (3000, 12000):
        (path := tmp_path / f"{rows}.csv").write_text("click,city\n" + "1,Oslo\n" * rows)
        columns = columns or choose_columns(path, Train())
        tracemalloc.start()
        assert len(load_clicks([str(path)], columns, Train())) == rows
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def test_a_split_puts_each_row_on_exactly_one_side(tmp_path):
    whole = load(write_shop(tmp_path / "a.csv", 101), categories=("id",))
    kept, held = whole.split(17)
    assert (len(kept), len(held)) == (84, 17)
    ids = [part.sample(101)["codes"][:, 0] for part in (kept, held, whole)]
    assert sorted(np.concatenate(ids[:2])) == sorted(ids[2])


def test_a_worker_is_sent_the_path_and_not_the_rows(tmp_path):
    clicks = load(write_shop(tmp_path / "a.csv"))
    assert len(clicks) == 400
    assert len(sent := pickle.dumps(clicks)) < 1000
    assert pickle.loads(sent)[5] == clicks[5]


def test_ids_are_categories_by_their_names_or_else_are_asked_about(tmp_path, capsys):
    rows = [f"{n * 37},{n % 9},{n % 5},{n * 11},{n % 7},{n % 2}" for n in range(50)]
    (path := tmp_path / "a.csv").write_text(
        "\n".join(["user,item,device_type,f7,views,click", *rows])
    )
    found = choose_columns(path, Train())
    assert (found.categories, found.numbers) == (["user", "item", "device_type"], ["f7", "views"])
    assert "Give --categories f7 if" in capsys.readouterr().err
    choose_columns(path, Train(numbers=("f7",)))
    assert not capsys.readouterr().err


def test_categories_that_differ_in_letter_case_alone_are_named(tmp_path, capsys):
    (path := tmp_path / "a.csv").write_text("click,city\n1,Oslo\n0,Lima\n1,OSLO\n")
    choose_columns(path, Train())
    assert "a.csv:4: 'OSLO' and 'Oslo' are two categories of city" in capsys.readouterr().err
