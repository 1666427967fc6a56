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


def read(paths, **flags):
    return [(e.label, e.text) for e in read_labelled(paths, Columns(**flags))]


def sentences(count):
    """Their first words are as varied as those of real prose, and none is English."""
    return [f"wort{n * n // 90} und so weiter {n}x" for n in range(count)]


@pytest.mark.parametrize("row", ["{1} __label__{0}", "{1} {0}", "{0}: {1}", "{0} {1}"])
def test_a_label_may_start_or_end_the_line(write, row):
    pairs = [(["good", "bad"][n % 2], text) for n, text in enumerate(sentences(200))]
    assert read(write("a.txt", "\n".join(row.format(*pair) for pair in pairs))) == pairs


def test_a_label_before_a_colon_may_have_several_words(write):
    pairs = [(label, "so it goes: on") for label in ("very bad", "very good", "fair")] * 3
    assert read(write("a.txt", "\n".join(map(": ".join, pairs)))) == pairs
    mails = [("spam", "Subject: buy it now!"), ("ham", "Subject: see you at noon.")] * 3
    assert read(write("a.txt", "\n".join(map(" ".join, mails)))) == mails


@pytest.mark.parametrize(
    "lines",
    [sentences(200), [f"{who} liked part {n}." for n in range(9) for who in ("We", "They")]],
)
def test_the_first_words_of_sentences_never_become_classes(write, lines):
    with pytest.raises(BadInput, match=r"a\.txt: .* start or end with a label.*--label-first"):
        read(write("a.txt", "\n".join(lines)))


def test_a_label_that_may_be_at_either_end_asks_for_the_flag(write):
    paths = write("a.txt", "red one 1\nblue two 0\nred three 0\nblue four 1\n")
    with pytest.raises(BadInput, match="--label-first or --no-label-first"):
        read(paths)
    assert read(paths, label_first=True)[0] == ("red", "one 1")
    assert read(paths, label_first=False)[0] == ("1", "red one")


@pytest.mark.parametrize(
    "line",
    [
        "__label__0 , __label__film , so dull",
        "__label__0,__label__film so dull",
        "so dull __label__0 __label__film",
        "__label__0 __label__film\tso very dull",
    ],
)
def test_several_labels_are_refused_however_they_are_parted(write, line):
    with pytest.raises(BadInput, match=r"a\.txt:1: .*several labels"):
        read(write("a.txt", f"{line}\n" * 4), header=False)


@pytest.mark.parametrize("text", ["Le film {}, et\tpuis", "We saw film {}.\n\nThe end."])
def test_a_folder_for_each_class_is_read_as_scikit_learn_does(write, tmp_path, text):
    from sklearn.datasets import load_files

    for n in range(8):
        (tmp_path / ["neg", "pos"][n % 2]).mkdir(exist_ok=True)
        write(f"{['neg', 'pos'][n % 2]}/{n}.txt", text.format(n))
    theirs = load_files(tmp_path, encoding="utf-8", shuffle=False)
    names = [theirs.target_names[place] for place in theirs.target]
    assert read([str(tmp_path)]) == list(zip(names, theirs.data, strict=True))
    assert len(read_texts([str(tmp_path)], Columns(), ["neg", "pos"])) == 8


@pytest.mark.parametrize("name", ["{}.txt", "reviews.{}", "reviews-{}.txt"])
def test_a_file_for_each_class_has_an_example_on_each_line(write, name):
    paths = [
        *write(name.format("neg"), "the end\nwe left\n"),
        *write(name.format("pos"), "the best"),
    ]
    assert read(paths) == [("neg", "the end"), ("neg", "we left"), ("pos", "the best")]


def test_files_whose_lines_have_labels_are_not_classes(write):
    lines = "good so fine\nbad so dull\n" * 2
    assert {label for label, _ in read([*write("a.txt", lines), *write("b.txt", lines)])} == {
        "good",
        "bad",
    }


@pytest.mark.parametrize(
    ("names", "flag"),
    [("question\tsentence", None), ("Premise\tHypothesis", None), ("en\tfr", "en,fr")],
)
def test_two_texts_are_a_pair(write, capsys, names, flag):
    paths = write("a.tsv", f"index\t{names}\tlabel\n0\tWho built it?\tIt leaves at ten.\tno\n")
    (example,) = read_labelled(paths, Columns(text_column=flag))
    assert (example.text, example.pair, example.label) == (
        "Who built it?",
        "It leaves at ten.",
        "no",
    )
    assert "not used: 'index'; 1 example" in capsys.readouterr().err


def test_a_second_text_that_is_not_read_is_named(write, capsys):
    paths = write("a.csv", "title,text,label\nA day at sea,It was very wet,1\n")
    assert read(paths) == [("1", "It was very wet")]
    assert "--text-column 'title,text'" in capsys.readouterr().err
