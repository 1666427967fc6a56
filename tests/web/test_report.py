import json
import re

from tests.support import cli
from tests.web.runs import MARKUP, make_run, write_rows, write_sample


def embedded(path):
    return json.loads(re.search(r'"application/json">(.*?)</script>', path.read_text())[1])


def test_a_report_goes_into_the_run_unless_told_otherwise(tmp_path):
    folder = make_run(tmp_path / "run")
    assert cli("report", folder).out == f"{folder}/report.html\n"
    assert embedded(folder.path / "report.html")["curves"][0][0]["values"] == [3, 2, 1]
    for _ in range(2):
        cli("report", folder, "--out", tmp_path / "new" / "r.html")
    assert "connect-src 'none'" in (tmp_path / "new" / "r.html").read_text()


def test_a_report_goes_into_a_folder_that_is_named(tmp_path):
    folder = make_run(tmp_path / "run")
    for out in (f"{tmp_path}/new/", tmp_path / "new"):
        assert cli("report", folder, "--out", out).out == f"{tmp_path}/new/report.html\n"
    assert embedded(tmp_path / "new" / "report.html")["runs"][0]["name"] == "run"


def test_no_text_can_close_the_script_that_holds_it(tmp_path):
    folder = make_run(tmp_path / "run", notes=MARKUP + "$data\ud800")
    write_rows(folder, [{"step": 1, MARKUP: 1.0}])
    name = write_sample(folder, 1, MARKUP).name
    cli("report", folder)
    text, data = (folder.path / "report.html").read_text(), embedded(folder.path / "report.html")
    assert text.count("<script") == text.count("</script") == 2 and "<!--" not in text
    assert data["samples"][name][0]["text"] == data["curves"][0][0]["name"] == MARKUP
    assert data["runs"][0]["notes"] == MARKUP + r"$data\ud800"


def test_many_samples_are_thinned_and_the_latest_is_kept(tmp_path):
    folder = make_run(tmp_path / "run", step=250)
    names = [write_sample(folder, step, "text").name for step in range(251)]
    cli("report", folder)
    kept = list(embedded(folder.path / "report.html")["samples"])
    assert 50 <= len(kept) <= 100 and kept[-1] == names[-1]


def test_a_bad_folder_or_destination_is_refused_and_nothing_is_overwritten(tmp_path):
    folder = make_run(tmp_path / "run")
    before = folder.metrics.read_bytes()
    assert "does not exist" in cli("report", tmp_path / "none", status=2).err
    for out in (folder.metrics, f"{folder.metrics}/", folder.metrics / "r.html"):
        assert "--out" in cli("report", folder, "--out", out, status=2).err
    assert folder.metrics.read_bytes() == before
