"""`lrpilot report`."""

import json
from pathlib import Path

import pytest


def record(kind, episodes=0, **values):
    return json.dumps({"kind": kind, "time": episodes, "episodes": episodes, **values}) + "\n"


@pytest.fixture
def page_of(lrpilot):
    def draw(*lines):
        Path("X_metrics.jsonl").write_text("".join(lines))
        lrpilot("report .")
        return Path("X_report.html").read_text()

    return draw


def test_the_page_is_self_contained_and_names_stay_text(lrpilot, page_of):
    name = "<script>alert('é')"
    page = page_of(
        record("start"),
        record("test", 1, reward_mean=777, best=True),
        record("start", settings={"env": name, "log_dir": name}, trainee=name),
        *(record("episode", i, reward=i % 7, val_loss=None) for i in range(300)),
        record("test", 300, reward_mean=-4.25e-6, best=True),
        record("event", 9, message=name),
        '{"kind": "epi',
    )
    assert "<script" not in page
    assert page.count("&lt;script&gt;alert(&#x27;é") == 6
    assert page.count("<img") == page.count('src="data:') == page.count("src=") == 2
    assert "<b>-4.25e-06</b>" in page
    assert "not a metrics file" in lrpilot("report X_report.html", fails=True)


def test_the_page_says_what_ran(page_of):
    settings = {"env": "LRPilot-v0", "task": "/home/ann/job.py:mine", "architecture": "resnet18"}
    page = page_of(
        record("start", settings=settings, controller="from the shipped one", version="1.1"),
        record("start", settings=settings, controller="resumed", version="1.2", resumed=True),
    )
    for said in ("task</td><td>.../job.py:mine", "from the shipped one", "1.1 1.2"):
        assert said in page
    assert "resnet18" not in page


def test_secrets_and_folders_in_the_metrics_stay_off_the_page(page_of):
    def start(token):
        settings = {"env": "A-v0", "env_kwargs": [f"token={token}", "g=9.8"]}
        return record("start", settings=settings | {"log_dir": "/home/ann/logs"}, resumed=True)

    message = 'File "/home/ann/job.py": 0ld-s3cr3t was refused'
    page = page_of(start("0ld-s3cr3t"), record("event", message=message), start("new-s3cr3t"))
    assert not any(word in page for word in ("s3cr3t", "/ann"))
    assert "token=&lt;hidden&gt; g=9.8" in page
    assert "&lt;hidden&gt; was refused" in page


@pytest.mark.parametrize(("objective", "drawn"), [(0.5, False), (0.9, True)])
def test_a_metric_is_drawn_where_the_task_has_one(page_of, objective, drawn):
    page = page_of(record("start"), record("episode", 1, val_loss=0.5, objective=objective))
    assert ("final metric" in page) == drawn


def test_only_an_earlier_report_is_replaced(lrpilot, page_of):
    assert page_of(record("start")) != page_of(record("start", 5))
    Path("X_report.html").write_text(mine := "<!doctype html><title>Mine</title>")
    Path("link.html").symlink_to("gone.html")
    for flags in ("", "--out link.html"):
        assert "is not a report" in lrpilot(f"report . {flags}", fails=True)
    assert Path("X_report.html").read_text() == mine
