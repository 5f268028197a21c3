import json
import re

import pytest
import torch
from selenium.webdriver.common.by import By
from torch import nn
from torch.utils.data import TensorDataset

import fedtier
from fedtier.report.page import write_report
from tests.builders import PLAIN, train_blobs
from tests.report.runs import add_round, crowd, finish, scores, start, verdict

HOSTILE = "<script>document.title='run'</script>\"'><img src=x onerror=alert(1)><!--"


def visit(browser, run, width=1280):
    url = write_report(run).as_uri()
    browser.visit(url, width)
    assert (browser.complaints(), browser.requests()) == ([], {url})
    assert browser.execute_script("return document.documentElement.scrollWidth") <= width


def rows(browser):
    return browser.each(".tree tbody tr", "[...e.cells].map(cell => cell.innerText)")


def names(browser):
    return browser.each(".tree .name")


def widths(browser, selector):
    return browser.each(selector, "e.getBoundingClientRect().width")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train_blobs(tmp_path_factory.mktemp("blobs"))


@pytest.mark.parametrize("width", [1280, 360])
def test_a_run_is_drawn_offline(browser, trained, width):
    visit(browser, trained.out, width)
    fleet, alone = trained.metrics["accuracy"], trained.summary["public_only"]["accuracy"]
    assert browser.each(".tiles dt + dd")[:3] == [f"{fleet:.1%}", f"{alone:.1%}", "3"]
    # Two curves, each with a level, and the training loss.
    assert [drawn > 50 for drawn in widths(browser, ".plot polyline")] == [True] * 5
    assert len(browser.each(".plot circle")) == 3 * 3
    assert {"0", "1", "2"} <= set(browser.each(".bars > span"))
    assert sorted(names(browser)) == sorted(trained.summary["nodes"])
    assert all(re.fullmatch(r"[\d.]+ m?s", row[3]) for row in rows(browser))
    assert "lr\n0.05" in browser.each(".settings dl > div")


def test_a_regression_shows_its_errors(browser, tmp_path):
    x = torch.linspace(-1, 1, 200)[:, None]
    data = TensorDataset(x, x[:, 0] ** 3)
    fedtier.simulate(nn.Linear(1, 1), [data], data, settings=PLAIN, out=tmp_path, progress=False)
    visit(browser, tmp_path)
    assert browser.each("h2")[:4] == ["RMSE by round", "RMSE by traffic", "Predicted against true", "Errors"]
    assert [drawn > 150 for drawn in widths(browser, ".plot polygon")] == [True, True]
    hints = browser.each("rect title", "e.textContent")
    assert sum(int(hint.removeprefix("test rows: ")) for hint in hints if hint.startswith("test rows")) == 200
    assert "ublic rows alone" not in browser.each("main")[0]


def test_a_node_has_its_sums_and_its_mean_time(browser, tmp_path):
    start(tmp_path, 3, edges=1)
    for number, (kind, seconds) in enumerate([("kept", 1.0), ("missing", 0), ("kept", 2.0)], 1):
        verdicts = [verdict("hub", up=1000), verdict("pi", kind, edge="hub", up=500, down=2_000_000)]
        add_round(tmp_path, number, scores(0.5), verdicts, [180, seconds])
    visit(browser, tmp_path)
    assert rows(browser) == [
        ["hub1 device", "3 kB", "60 B", "3 min", "", "3 of 3", ""],
        ["pi", "1.5 kB", "6 MB", "1.5 s", "", "2 of 3", "1× missing"],
    ]


def test_users_text_stays_text(browser, tmp_path):
    run = tmp_path / "<script>"
    start(run, 1, edges=1, settings={"data.label": HOSTILE, "preset": HOSTILE})
    verdicts = [verdict(HOSTILE), verdict("<script>", "rejected", HOSTILE, edge=HOSTILE)]
    add_round(run, 1, scores(0.5, ("<script>", HOSTILE)), verdicts)
    finish(run, 1)
    visit(browser, run, 360)
    assert (browser.title, browser.each("h1"), names(browser)) == (
        "<script> · fedtier",
        ["<script>"],
        [HOSTILE, "<script>"],
    )
    assert rows(browser)[1][-1] == f"1× {HOSTILE}"
    assert {"<script>", HOSTILE} <= set(browser.each(".bars > span"))
    assert HOSTILE in browser.each(".settings dd")
    assert (len(browser.each("script")), browser.each("img")) == (2, [])


def test_ten_thousand_devices_are_folded_searched_sorted_and_paged(browser, tmp_path):
    crowd(tmp_path)
    visit(browser, tmp_path)
    assert (tmp_path / "report.html").stat().st_size < 700_000
    assert names(browser)[:5] == ["edge-15", "device-7777", "edge-18", "device-9001", "edge-0"]
    assert (len(names(browser)), browser.each(".tree .badge")) == (22, ["suspect", "missing"])

    browser.find_element(By.CSS_SELECTOR, ".tree .name").click()
    assert (len(names(browser)), names(browser)[1:3]) == (50, ["device-7777", "device-7500"])
    browser.find_element(By.ID, "forth").click()
    assert names(browser)[:2] == ["edge-15", "device-7548"]

    browser.find_element(By.TAG_NAME, "input").send_keys("E-123")
    assert names(browser) == ["edge-0", "device-123", "edge-2", *(f"device-123{i}" for i in range(10))]
    browser.refresh()
    browser.find_element(By.CSS_SELECTOR, "[data-key=time]").click()
    assert names(browser)[names(browser).index("edge-0") + 1] == "device-123"
    assert browser.complaints() == []


@pytest.mark.parametrize(
    ("fleet", "alone", "warned"),
    [
        (scores(0.8), scores(0.7), False),
        (scores(0.7), scores(0.7), True),
        ({"rmse": 1.0}, {"rmse": 2.0}, False),
        ({"rmse": 2.0}, {"rmse": 1.0}, True),
        ({"rmse": None}, {"rmse": 1.0}, True),
    ],
)
def test_the_page_says_when_federation_gained_nothing(tmp_path, fleet, alone, warned):
    start(tmp_path, 1, public_only=alone, measure="rmse" if "rmse" in alone else "accuracy")
    add_round(tmp_path, 1, fleet, [])
    finish(tmp_path, 1)
    assert ("does not beat the public rows alone" in write_report(tmp_path).read_text()) == warned


def test_the_command_writes_the_same_page_again(cli, tmp_path):
    page = train_blobs(tmp_path / "run").out / "report.html"
    first = page.read_bytes()
    page.unlink()
    done = cli("report", "run")
    assert (done.returncode, done.stdout, page.read_bytes()) == (0, "run/report.html\n", first)


def test_a_long_name_and_a_folder_that_is_not_utf8_are_no_obstacle(tmp_path):
    start(run := tmp_path / "caf\udce9", 1)
    add_round(run, 1, scores(0.5), [verdict("x" * 300)])
    assert "<h1>caf?</h1>" in write_report(run).read_text()


def test_a_damaged_history_is_named_and_does_not_cost_a_run_its_results(tmp_path, caplog):
    train_blobs(tmp_path, {"server.rounds": 1})
    (tmp_path / "history.jsonl").write_text("[]\n")
    assert train_blobs(tmp_path, {"server.rounds": 2}).summary["rounds"] == 2
    assert "history.jsonl is damaged" in caplog.text


def test_a_folder_that_is_no_run_or_is_damaged_is_refused(cli, tmp_path):
    assert "absent is no RUN" in cli("report", "absent").stderr
    start(tmp_path, 1)
    (tmp_path / "history.jsonl").write_text("[]\n")
    done = cli("report", ".")
    assert (done.returncode, "history.jsonl is damaged" in done.stderr) == (2, True)


def test_a_waiting_server_shows_who_has_joined(browser, tmp_path):
    start(tmp_path, 5, edges=1)
    nodes = [{"name": "hub", "role": "edge", "connected": True, "last_contact": 1}]
    nodes += [
        {"name": "pi", "role": "client", "connected": False, "last_contact": 1, "parent": "hub", "problem": "revoked"}
    ]
    status = {"format": 1, "written": 1e10, "state": "waiting", "reason": "1 of 2 have joined", "round": 0, "rounds": 5}
    (tmp_path / "status.json").write_text(
        json.dumps(status | {"since": 0, "round_seconds": 0, "expires": None, "nodes": nodes})
    )
    visit(browser, tmp_path)
    assert browser.each(".badge") == ["waiting", "offline"]
    assert (names(browser), rows(browser)[1][-1]) == (["hub", "pi"], "revoked")
    assert browser.each(".notice") == ["Waiting: 1 of 2 have joined"]


def test_an_edge_and_a_device_of_one_name_are_flagged_apart(tmp_path):
    start(tmp_path, 1, edges=1)
    add_round(tmp_path, 1, scores(0.5), [verdict("1", "malformed"), verdict("1", "missing", edge="1")])
    finish(tmp_path, 1, ["1"])
    page = write_report(tmp_path).read_text()
    assert "more often than not: edge 1." in page and "Missing at the end: 1." in page
