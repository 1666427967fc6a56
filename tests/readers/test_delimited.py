import csv
import io

import pytest

from steadyrun.errors import BadInput
from steadyrun.readers import limits, open_table
from steadyrun.readers.settings import Layout

ROWS = [
    ["good", "A fine café, and good value; go."],
    ["bad", 'She said "never again"\n\nand left | for good.'],
    ["bad", "Nothing to add here"],
    ["good", "Two paragraphs.\n\tThe second is indented."],
]


def written(rows, **options):
    buffer = io.StringIO()
    csv.writer(buffer, **{"lineterminator": "\n", **options}).writerows(rows)
    return buffer.getvalue()


def cells_of(table):
    return [list(row.cells.values()) for row in table]


def forms(header):
    rows = [header, *ROWS]
    clean = written(rows)
    return {
        "clean": clean,
        "semicolons": written(rows, delimiter=";"),
        "tabs": written(rows, delimiter="\t"),
        "pipes": written(rows, delimiter="|"),
        "declared": "sep=:\n" + written(rows, delimiter=":"),
        "all quoted": written(rows, quoting=csv.QUOTE_ALL),
        "padded": clean.replace("d,", "d, ").replace(",".join(header), ", ".join(header)),
        "padded unless quoted": clean.replace(",No", ", No").replace(
            ",".join(header), ", ".join(header)
        ),
        "crlf and bom": "\ufeff" + clean.replace("\n", "\r\n"),
        "cr": clean.replace("\n", "\r"),
        "utf-16": written(rows, delimiter="\t").encode("utf-16"),
        "windows-1252": clean.encode("cp1252"),
        "blank rows": "\n" + written([header, [], *ROWS[:2], ["", ""], [" "], *ROWS[2:], []]),
        "double spaced": written(rows, lineterminator="\r\r\n"),
        "title": "Export of March\n\n" + clean,
        "padded title": "Export of March,\n,\n" + clean,
        "trailing separators": written([[*row, "", ""] for row in rows]),
        "joined files": written([header, *ROWS[:2], header, *ROWS[2:]]),
    }


@pytest.mark.parametrize("header", [["LABEL", "Text"], ["Feeling", "Remark"]], ids=str)
@pytest.mark.parametrize("form", forms(["a", "b"]))
def test_a_table_reads_the_same_however_it_is_saved(save, header, form):
    table = open_table(save("a.CSV", forms(header)[form]))
    assert table.columns == tuple(header)
    assert cells_of(table) == cells_of(table) == ROWS
    assert table.text_column(None) == header[1]


@pytest.mark.parametrize("title", ["Reviews, March\n\n", "Title,Reviews\n\n", "Text\nof 2024\n"])
def test_a_title_may_look_like_a_row(save, title):
    table = open_table(save("a.csv", title + written([["label", "text"], *ROWS])))
    assert cells_of(table) == ROWS
    assert table.description == "UTF-8, comma-separated, header on line 3"


def test_rows_know_the_line_on_which_they_start(save):
    path = save("a.csv", written([["label", "text"], [], *ROWS]))
    assert [row.where for row in open_table(path)] == [f"{path}:{line}" for line in (3, 4, 7, 8)]


@pytest.mark.parametrize(
    "rows",
    [
        ROWS,
        [["1", "yes"], ["0", "no"]],
        [["#DIV/0!", "A formula gave this its label."], ["1", "And this one was typed in."]],
        [["0", "", "68fd1e64"], ["1", "7", "287e684f"]],
        [["The first of the lines."], ["And the second of them"]],
        [["question", "Where is the nearest station"], ["order", "Bring me two of those"]],
    ],
)
def test_a_first_row_of_data_is_not_lost(save, rows):
    table = open_table(save("a.csv", written(rows)))
    assert not table.has_header
    assert table.columns[0] == "1"
    assert cells_of(table) == rows


@pytest.mark.parametrize(
    "header", ["Review Text,Star Rating,Who", "Text,What they made of it,Name of the writer"]
)
def test_names_of_several_words_are_a_header(save, header):
    rows = ["Loved every minute of it,good,Ann", "Awful,bad,Bo", "Not worth the time,bad,Cy"]
    table = open_table(save("a.csv", "\n".join([header, *rows, "A joy to watch,good,Di"])))
    assert table.columns == tuple(header.split(","))


def test_an_unclear_first_row_asks_for_the_flag(save):
    path = save("a.csv", "\nred,round\ngreen,long\nblue,flat\n")
    with pytest.raises(BadInput, match=r"a\.csv:2: .*--header or --no-header"):
        open_table(path)
    assert len(cells_of(open_table(path, Layout(header=False)))) == 3
    assert open_table(path, Layout(header=True)).columns == ("red", "round")
    assert open_table(path, names=["Round"]).has_header


def test_an_unclear_separator_asks_for_the_flag(save):
    path = save("a.csv", "1,5;2,5\n3,5;4,5\n")
    with pytest.raises(BadInput, match=r"a\.csv:1: .*comma or semicolon.*--separator"):
        open_table(path)
    assert cells_of(open_table(path, Layout(separator="semicolon"))) == [
        ["1,5", "2,5"],
        ["3,5", "4,5"],
    ]


def test_a_header_settles_decimal_commas(save):
    table = open_table(save("a.csv", "size;price\n1,5;2,5\n3,5;4,5\n"))
    assert cells_of(table) == [["1,5", "2,5"], ["3,5", "4,5"]]


def test_unquoted_prose_in_one_column_is_not_cut_silently(save):
    lines = ["Well, yes", "That is what they said, and it was so", "We went home early, all of us"]
    path = save("a.csv", "\n".join(["text", *lines]))
    with pytest.raises(BadInput, match=r"a\.csv:2: .*--separator"):
        cells_of(open_table(path))
    assert cells_of(open_table(path, Layout(separator="line"))) == [[line] for line in lines]


@pytest.mark.parametrize("separator", [";", "\t"])
def test_one_column_keeps_its_commas_where_cells_are_parted_otherwise(save, separator):
    rows = [["Well, yes, it was"], ['He said "no"; we left'], ["It rained, so we left"]]
    path = save("a.csv", written([["text"], *rows], delimiter=separator))
    assert cells_of(open_table(path)) == rows


def test_stray_quotes_in_tsv_are_text(save):
    rows = [
        ["1", '"Great" is not the word'],
        ["0", '"Opened and never closed'],
        ["1", "Nothing special"],
        ["0", 'A screen of 15"'],
        ["1", '"Opened at the end'],
    ]
    assert cells_of(open_table(save("a.tsv", "\n".join(map("\t".join, rows))))) == rows


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("1", "has 1 cell, but line 1 has 2"),
        ("1,cut, by a comma", "has 3 cells"),
        ('1,"never closed', "quote"),
        ('1,"a "nested" quote"', "quote"),
        ("," * 100_000, "limit of 100,000 cells"),
    ],
    ids=lambda value: value[:12],
)
@pytest.mark.parametrize("before", [1, 500])
def test_a_broken_row_is_named_by_its_line(save, row, message, before):
    content = "label,text\n" + "0,some words\n" * before + row + '\n1,"more, words"\n'
    with pytest.raises(BadInput, match=rf"a\.csv:{before + 2}: .*{message}"):
        cells_of(open_table(save("a.csv", content)))


def test_cells_may_be_very_long_but_not_endless(save, monkeypatch):
    book = "A line of a long book, with a comma.\n" * 40_000
    path = save("a.csv", written([["text", "label"], [book, "1"]]))
    assert cells_of(open_table(path)) == [[book, "1"]]
    monkeypatch.setattr(limits, "RECORD", 1000)
    with pytest.raises(BadInput, match=r"a\.csv:2: .*1,000 characters"):
        cells_of(open_table(path))


def test_columns_are_chosen_by_name_number_or_custom(save):
    table = open_table(save("a.csv", ",Star Rating,text,TEXT\n0,5,So good,Very fine\n"))
    assert table.columns == ("1", "Star Rating", "text (3)", "TEXT (4)")
    assert table.column("star_rating", usual=(), flag="--label") == "Star Rating"
    assert table.column(None, usual=("label", "star rating"), flag="--label") == "Star Rating"
    assert table.text_column("4") == "TEXT (4)"
    assert table.text_column(None, besides=["text (3)"]) == "TEXT (4)"
    assert table.find(["label"]) is None
    for wanted in (None, "stars", "0", "5"):
        with pytest.raises(BadInput, match=r"a\.csv:2: .*--label one of: 1, Star Rating"):
            table.column(wanted, usual=["label"], flag="--label")


def test_two_columns_of_prose_ask_for_the_flag(save):
    table = open_table(save("a.csv", "id,en,fr\n1,The cat is here,Le chat est ici\n"))
    with pytest.raises(BadInput, match="--text-column one of: id, en, fr"):
        table.text_column(None)


@pytest.mark.parametrize("content", ["", "\n \n", ",,\n"])
def test_an_empty_table_is_refused(save, content):
    with pytest.raises(BadInput, match="holds no rows"):
        open_table(save("a.csv", content))


@pytest.mark.parametrize(
    "others",
    [
        ["Close the door.\tcommand", "It is cold today.\tstatement"],
        ["Close the door.\tcommand", "Where are we now?\tquestion", "Sit down, please.\tcommand"],
        ["Close the door.\tcommand", "It is cold today.\tstatement"] * 3,
    ],
)
def test_a_question_labelled_question_is_not_a_header(save, others):
    lines = ["What is your name?\tquestion", *others]
    try:
        assert cells_of(open_table(save("a.tsv", "\n".join(lines)))) == [
            line.split("\t") for line in lines
        ]
    except BadInput as error:
        assert "--header or --no-header" in str(error)


def test_a_survey_may_have_a_question_for_a_name(save):
    table = open_table(save("a.csv", "What did you think of it?,label\nNot much at all,bad\n"))
    assert table.columns == ("What did you think of it?", "label")


def test_rows_that_are_left_out_are_counted_and_told_once(save, capsys):
    table = open_table(save("a.csv", "Export\n\nlabel,text\n1,So good\nlabel,text\n0,So bad\n"))
    assert len(cells_of(table)) == len(cells_of(table)) == 2
    assert table.left_out == {"above the header": 1, "equal to the header": 1}
    assert capsys.readouterr().err.count("a.csv:5: left out 1 row equal to the header") == 1


@pytest.mark.parametrize("last", ["We rowed on, badly", "We rowed until dusk, badly"])
def test_sentences_with_one_comma_each_are_not_cut_silently(save, last):
    """With the second, the first line is the shortest before its comma, as a header would be."""
    lines = ["I took oars, rope and a can of oil", "The lake was wide, and cold", last]
    path = save("a.csv", "\n".join(lines))
    with pytest.raises(BadInput, match=r"a\.csv:1: .*--separator comma, or --separator line"):
        open_table(path)
    assert cells_of(open_table(path, Layout(separator="line"))) == [[line] for line in lines]
    labelled = save("b.csv", "1, cheese and a flask of tea\n0, and it was dusty too\n")
    assert open_table(labelled).columns == ("1", "2")
