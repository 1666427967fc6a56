import email
import email.policy
import socket

import pytest
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult

import steadyrun as sr
from tests import toy
from tests.support import assert_identical, cli

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Session.login_data")]

PASSWORD = "s3cr3t-hunter2"


def mail_url(port):
    return f"mailto://me:{PASSWORD}@127.0.0.1:{port}?from=run@example.com&to=me@example.com"


@pytest.fixture
def listener():
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        yield server


@pytest.fixture
def mailbox(listener):
    class Mailbox(list):
        async def handle_DATA(self, server, session, envelope):
            self.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
            return "250 OK"

        def about(self, kind):
            return [message for message in self if message["Subject"].endswith(kind)]

    box, port = Mailbox(), listener.getsockname()[1]
    listener.close()
    box.url = mail_url(port)
    options = {"authenticator": lambda *_: AuthResult(success=True), "auth_require_tls": False}
    server = Controller(box, hostname="127.0.0.1", port=port, ready_timeout=60, **options)
    server.start()
    yield box
    server.stop()


def text(message):
    return message.get_body(["plain"]).get_content()


@pytest.mark.plots
def test_a_best_is_told_once_per_gap_and_the_end_comes_with_its_picture(tmp_path, mailbox):
    hooks = {"notify": sr.Notify(mailbox.url, timeout=120)}
    toy.run(tmp_path, steps=30, evals=toy.val(), eval_every=5, hooks=hooks).fit()
    [best], [end] = mailbox.about("new best"), mailbox.about("finished")
    assert "at step 5." in text(best)
    [picture] = end.iter_attachments()
    assert picture.get_content().startswith(b"\x89PNG")


def test_a_threshold_holds_back_lesser_bests(tmp_path, mailbox):
    hooks = {"notify": sr.Notify(mailbox.url, threshold=1e-9, timeout=120)}
    toy.run(tmp_path, steps=10, evals=toy.val(), eval_every=5, hooks=hooks).fit()
    assert [message["Subject"] for message in mailbox] == [f"{tmp_path.name}: finished"]


def test_trouble_and_failure_are_told_as_text(tmp_path, mailbox):
    def fail(run):
        raise RuntimeError("<script>alert(1)</script>")

    task = sr.Task(toy.Augmented(), lambda model, batch: toy.loss(model, batch) / 0)
    hooks = {"notify": sr.Notify(mailbox.url, timeout=120), "fail": toy.on_step(3, fail)}
    with pytest.raises(RuntimeError):
        toy.run(tmp_path, steps=9, tasks=task, hooks=hooks).fit()
    [trouble], [failure] = mailbox.about("trouble"), mailbox.about("failed")
    assert "Step 1 was skipped" in text(trouble)
    assert "RuntimeError: <script>alert(1)</script>" in text(failure)
    assert "text/html" not in [part.get_content_type() for part in failure.walk()]


@pytest.mark.parametrize("hangs", [True, False])
def test_a_server_that_hangs_or_refuses_does_not_affect_training(tmp_path, listener, hangs, capsys):
    if hangs:
        listener.listen()
    options = {"steps": 10, "evals": toy.val(), "eval_every": 5}
    notify = sr.Notify(mail_url(listener.getsockname()[1]), timeout=0.3 if hangs else 120)
    toy.run(tmp_path / "told", hooks={"notify": notify}, **options).fit()
    said = capsys.readouterr().err
    assert ("Gave up on a notice" if hangs else "could not be delivered") in said
    assert PASSWORD not in said
    toy.run(tmp_path / "plain", **options).fit()
    assert_identical(tmp_path / "told", tmp_path / "plain")


def test_the_password_is_written_nowhere_and_a_replay_tells_nobody(tmp_path, mailbox, monkeypatch):
    (tmp_path / "text.txt").write_text("to be or not to be\n" * 200)
    tiny = [
        "--model",
        "scratch",
        "--layers",
        "1",
        "--width",
        "16",
        "--context",
        "8",
        "--val-fraction",
        "0",
    ]
    run = tmp_path / "run"
    first = cli(
        "train",
        "lm",
        tmp_path / "text.txt",
        *tiny,
        "--run",
        run,
        "--steps=2",
        "--notify",
        mailbox.url,
    )
    monkeypatch.setenv("STEADYRUN_NOTIFY", mailbox.url)
    second = cli("resume", run, "--steps=4")
    cli("replay", run, tmp_path / "again")
    bad = cli("resume", run, "--notify", f"nonsense://{PASSWORD}", status=2)
    assert len(mailbox) == len(mailbox.about("finished")) == 2
    assert PASSWORD not in first.err + second.err + bad.err
    assert not [
        p for p in tmp_path.rglob("*") if p.is_file() and PASSWORD.encode() in p.read_bytes()
    ]
