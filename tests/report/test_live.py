import signal
import socket
import subprocess
import sys
import threading
from contextlib import redirect_stderr
from http.client import HTTPConnection
from urllib.parse import urlsplit

import pytest
from selenium.webdriver import ActionChains
from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait

import fedtier
from fedtier.report.files import marked_in_use
from fedtier.report.live import live_page
from fedtier.report.status import examine
from fedtier.server.folder import RunFolder
from tests.report.runs import add_round, finish, scores, start, verdict


def announced(capsys):
    (url,) = (line.split()[-1] for line in capsys.readouterr().err.splitlines() if line.startswith("live at"))
    return url


def get(url, path=None):
    connection = HTTPConnection(urlsplit(url).netloc, timeout=20)
    connection.request("GET", path or urlsplit(url).path)
    with connection.getresponse() as response:
        return response.status, response.read().decode()


@pytest.fixture
def url(tmp_path, capsys):
    start(tmp_path, 2)
    with live_page("") as show:
        show(tmp_path)
        yield announced(capsys)


def test_the_page_is_on_loopback_and_nothing_else_is_served(url):
    assert urlsplit(url).hostname == "127.0.0.1"
    assert get(url)[0] == 200
    assert [get(url, urlsplit(url).path + path)[0] for path in ("/run.json", "/../run.json")] == [403] * 2


def test_only_who_has_the_printed_address_reads_the_page(url, tmp_path):
    file, path = tmp_path / "live.token", urlsplit(url).path
    assert path == f"/{file.read_text().strip()}" and len(path) == 33 and file.stat().st_mode & 0o777 == 0o600
    for wrong in ("/", path[:-1], "/" + "0" * 32, "/live.token", "/report.html"):
        status, text = get(url, wrong)
        assert (status, "after `live at`" in text, "0123abcd" in text) == (403, True, False)
    assert path[1:] not in get(url)[1]


@pytest.mark.parametrize("content", [b"", b"abcd", b"\xff" * 32])
def test_a_damaged_token_is_replaced(tmp_path, capsys, content):
    start(tmp_path, 2)
    (tmp_path / "live.token").write_bytes(content)
    with live_page("") as show:
        show(tmp_path)
        assert get(url := announced(capsys))[0] == 200 and len(urlsplit(url).path) == 33


@pytest.mark.parametrize(
    ("mode", "journal", "told"), [(0o600, False, True), (0o644, False, False), (0o600, True, False)]
)
def test_a_log_that_others_can_read_has_no_token(tmp_path, monkeypatch, mode, journal, told):
    start(tmp_path, 2)
    with (file := tmp_path / "log").open("w") as log, redirect_stderr(log), live_page("") as show:
        file.chmod(mode)
        monkeypatch.setenv("JOURNAL_STREAM", f"{file.stat().st_dev}:{file.stat().st_ino}" * journal)
        show(tmp_path)
    token = tmp_path / "live.token"
    assert (token.read_text() in file.read_text(), str(token) in file.read_text()) == (told, not told)


def test_a_json_log_has_no_token(tmp_path):
    options = ["--set", "server.rounds=1", "--set", "topology.devices=2", "--out", tmp_path, "--log-format", "json"]
    said = subprocess.run(
        [sys.executable, "-m", "fedtier", "simulate", *options], capture_output=True, text=True
    ).stderr
    assert "live at http://127.0.0.1:" in said and (tmp_path / "live.token").read_text().strip() not in said


def test_a_damaged_file_is_named_and_the_server_goes_on(url, tmp_path):
    (tmp_path / "history.jsonl").write_text("?\n")
    status, text = get(url)
    assert (status, "history.jsonl is damaged" in text) == (503, True)
    (tmp_path / "history.jsonl").write_text('{"round": 1, "still being writ')
    assert get(url)[0] == 200


@pytest.fixture
def until(browser):
    def wait(selector, expected):
        WebDriverWait(browser, 30, 0.1).until(lambda _: browser.each(selector) == expected)

    yield wait
    browser.get("about:blank")


def test_an_open_page_follows_the_run_to_its_end_and_keeps_the_search(browser, until, tmp_path, capsys):
    verdicts = [verdict("pi"), verdict("nano")]
    start(tmp_path, 2)
    with live_page("") as show, marked_in_use(tmp_path):
        show(tmp_path)
        browser.visit(url := announced(capsys))
        browser.find_element(By.TAG_NAME, "input").send_keys("pi")
        add_round(tmp_path, 1, scores(0.5), verdicts)
        until(".tree td:nth-child(6)", ["1 of 1"])
        add_round(tmp_path, 2, scores(0.75), verdicts)
        finish(tmp_path, 2)
    until("header .badge", ["finished"])
    assert (browser.each(".tiles dt + dd")[0], browser.each(".tree td:nth-child(6)")) == ("75.0%", ["2 of 2"])
    assert browser.switch_to.active_element.tag_name == "input"
    assert (browser.each("#lost"), browser.complaints(), browser.requests()) == ([], [], {url})


def test_a_click_a_selection_and_an_unfolded_list_outlast_an_update(browser, until, tmp_path, capsys):
    classes, verdicts = [f"class-{i}" for i in range(30)], [verdict("hub"), verdict("pi", edge="hub")]
    start(tmp_path, 9, edges=1)
    add_round(tmp_path, 1, scores(0.5, classes), verdicts)
    with marked_in_use(tmp_path), live_page("") as show:
        show(tmp_path)
        browser.visit(announced(capsys))
        browser.find_element(By.TAG_NAME, "summary").click()
        ActionChains(browser).click_and_hold(browser.find_element(By.CSS_SELECTOR, ".edge .name")).perform()
        add_round(tmp_path, 2, scores(0.6, classes), verdicts)
        until(".tree td:nth-child(6)", ["2 of 2"] * 2)
        ActionChains(browser).release().perform()
        assert browser.each(".tree .name") == ["hub"]

        browser.each(".sub", "getSelection().selectAllChildren(e)")
        add_round(tmp_path, 3, scores(0.7, classes), [*verdicts, verdict("bad", "malformed", edge="hub")])
        until("#suspect", ["Suspects, found at fault more often than not: bad."])
        assert "run 0123abcd" in browser.execute_script("return getSelection().toString()")
        assert browser.each("details", "e.open") == [True]
        patched = browser.each(".tiles, .row", "e.innerText")
        browser.refresh()
        browser.find_element(By.TAG_NAME, "summary").click()
        assert browser.each(".tiles, .row", "e.innerText") == patched


def test_a_stopped_run_is_picked_up_again_when_it_resumes(browser, until, tmp_path, capsys):
    asked = "return performance.getEntriesByType('resource').some(entry => entry.initiatorType === 'fetch')"
    start(tmp_path, 2)
    with live_page("") as show, marked_in_use(tmp_path):
        show(tmp_path)
        browser.visit(url := announced(capsys))
        assert browser.title == f"live · training · {tmp_path.name} · fedtier"
        WebDriverWait(browser, 20, 0.1).until(lambda _: browser.execute_script(asked))
    until("#state", ["stopped"])
    WebDriverWait(browser, 20, 0.1).until(lambda _: browser.complaints())  # it has asked in vain
    assert browser.each("#state") == ["stopped"]
    with live_page("") as show, marked_in_use(tmp_path):
        show(tmp_path)
        assert announced(capsys) == url
        until("#state", ["live · training"])


SERVING = """
import pathlib, sys
from fedtier.report import files, live, page
page.FOLLOWING = page.FOLLOWING.replace("PATIENCE = 5.0", "PATIENCE = 1.0")
with live.live_page("") as show, files.marked_in_use(run := pathlib.Path(sys.argv[1])):
    show(run)
    sys.stdin.read()
"""


def test_the_badge_and_the_title_say_when_a_run_is_suspended_or_killed(browser, until, tmp_path):
    start(tmp_path, 2)
    lost, command = "no answer · see report.html", [sys.executable, "-c", SERVING, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as run:
        try:
            browser.visit(run.stderr.readline().split()[-1])
            for sent, state in ((signal.SIGSTOP, lost), (signal.SIGCONT, "live · training"), (signal.SIGKILL, lost)):
                run.send_signal(sent)
                until("#state", [state])
                assert browser.title.startswith(state) and browser.each("#lost", "e.hidden") == [state != lost]
        finally:
            run.kill()


def test_a_tab_in_the_background_gets_the_last_page_although_its_timers_rest(browser, until, tmp_path, capsys):
    start(tmp_path, 1)
    with live_page("") as show, marked_in_use(tmp_path):
        show(tmp_path)
        browser.visit(announced(capsys))
        browser.execute_script(
            "Object.defineProperty(document, 'hidden', {value: true}); window.setTimeout = () => {};"
            "const real = fetch; window.fetch = (url, how) => (window.asked = how.headers.Prefer, real(url, how))"
        )
        WebDriverWait(browser, 20, 0.1).until(lambda _: browser.execute_script("return window.asked") == "wait=20")
        add_round(tmp_path, 1, scores(0.75), [])
        finish(tmp_path, 1)
    until("#state", ["finished"])
    assert browser.title.startswith("finished") and browser.each(".tiles dt + dd")[0] == "75.0%"


def test_a_running_simulation_is_served_and_has_a_status(tmp_path, capsys, monkeypatch):
    seen, commit = [], RunFolder.commit

    def look_and_commit(*arguments):
        seen.append((get(announced(capsys))[1], examine(tmp_path, 0)))
        commit(*arguments)

    monkeypatch.setattr(RunFolder, "commit", look_and_commit)
    result = fedtier.simulate(settings={"server.rounds": 1, "topology.devices": 2}, out=tmp_path, live=True)
    ((page, health),) = seen
    assert "live · training" in page and "0 of 1" in page
    assert f"{result.summary['public_only']['accuracy']:.1%}" in page
    assert (health.state, health.rounds, health.stalled) == ("training", 1, None)
    assert "fedtier-live" not in [thread.name for thread in threading.enumerate()]


def test_the_command_serves_unless_told_not_to_and_python_only_if_asked(cli, tmp_path, monkeypatch, capsys):
    command = ("simulate", "--set", "server.rounds=1", "--set", "topology.devices=2", "--out", "run")
    assert cli(*command).stderr.count("live at http://127.0.0.1:") == 1
    fedtier.simulate(settings={"server.rounds": 1, "topology.devices": 2}, out=tmp_path / "run")
    assert "live at" not in capsys.readouterr().err
    monkeypatch.setenv("FEDTIER_LIVE", "off")
    assert "live at" not in cli(*command).stderr


def test_a_bad_or_taken_address_is_refused_before_anything_is_written(cli, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for address in ("yes", "99999", "127.0.0.1:x", "http://127.0.0.1:1", taken.getsockname()[1]):
            done = cli("simulate", "--live", address)
            assert (done.returncode, done.stderr.startswith("error: --live")) == (2, True)
    assert not list(tmp_path.iterdir())
