import pytest

from steadyrun.errors import BadInput
from steadyrun.recipes.classify.examples import read_labelled, read_texts
from steadyrun.recipes.classify.settings import Columns

PAIRS = [("1", "a fine, warm film"), ("0", "it is far too long"), ("1", "I liked it a lot")] * 2


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (tmp_path / name).write_text(content, encoding="utf-8", newline="")
        return [str(tmp_path / name)]

    return write


def laid_out(row, head=""):
    return head + "".join(row.format(label, text) + "\n" for label, text in PAIRS)


@pytest.mark.parametrize(
    ("name", "head", "row"),
    [
        ("a.txt", "", "{} {}"),
        ("a.txt", "\ufeff", "  {}   {} \r\n\r"),
        ("a.txt", "label text\n", "{} {}"),
        ("a.txt", "", "__label__{} {}"),
        ("a.txt", "", "{}: {}"),
        ("a.txt", "", "{}.0 {}"),
        ("a.txt", "", "{}.000000e+00 {}"),
        ("a.txt", "", "{}\t{}"),
        ("a.txt", "", "{}\t{}\t"),
        ("a.txt", "", "{1}\t{0}"),
        ("a.txt", "", '{},"{}"'),
        ("a.csv", "Review;Sentiment\n", "{1};{0}"),
        ("a.csv", "id,words,stars\n", '7,"{1}",{0}'),
        ("a.jsonl", "", '{{"label": {}, "sentence": "{}"}}'),
    ],
)
def test_every_layout_gives_the_same_examples(write, name, head, row):
    examples = read_labelled(write(name, laid_out(row, head)), Columns())
    assert [(example.label, example.text) for example in examples] == PAIRS


def test_flags_settle_columns_that_cannot_be_told_apart(write):
    paths = write("a.tsv", laid_out("{}\t5\t{}", "liked\tstars\ttext\n"))
    with pytest.raises(BadInput, match="--label-column one of: liked, stars"):
        read_labelled(paths, Columns())
    assert {e.label for e in read_labelled(paths, Columns(label_column="STARS"))} == {"5"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "label,text\n1,so good\n,so bad\n", "a.csv:3: the label is missing"),
        ("a.txt", "__label__a one\n\n__label__a __label__b two\n", "a.txt:3: .* several labels"),
        ("a.jsonl", '{"text": "one", "label": [1, 2]}\n', "a.jsonl:1: .* one text and one label"),
        ("a.csv", "label,text\n", "holds no examples"),
        ("a.txt", "\n\n", "holds no examples"),
    ],
)
def test_a_bad_row_is_named_with_its_file_and_line(write, name, content, message):
    with pytest.raises(BadInput, match=message):
        read_labelled(write(name, content), Columns())


@pytest.mark.parametrize(
    ("name", "head", "row", "labelled"),
    [
        ("a.txt", "", "{1}", False),
        ("a.txt", "", "{} {}", True),
        ("a.csv", "text\n", '"{1}"', False),
        ("a.tsv", "", "{}\t{}", True),
    ],
)
def test_labels_are_told_from_the_text_where_they_are_optional(write, name, head, row, labelled):
    examples = read_texts(write(name, laid_out(row, head)), Columns(), ["0", "1"])
    expected = [(label if labelled else "", text) for label, text in PAIRS]
    assert [(example.label, example.text) for example in examples] == expected


def test_a_first_word_that_is_also_a_label_stays_in_the_text(write):
    paths = write("a.txt", "good grief\nnot for me\n")
    assert read_texts(paths, Columns(), ["good", "bad"])[0].text == "good grief"
    assert read_texts(paths, Columns(label_first=True))[0].text == "grief"
