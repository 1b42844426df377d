import csv
import shutil
from itertools import cycle

import pytest
import tiny
from playwright.sync_api import sync_playwright

import align_mol
from align_mol.data.tables import read_rows
from align_mol.data.tokens import Chat
from align_mol.run_folder import RunFolder


@pytest.fixture
def browse():
    """Opens a file in headless Chromium. The test fails if the page asks for anything else or logs an error."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    problems = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-background-networking"])

        def visit(file):
            page = browser.new_page()
            page.on("request", lambda request: request.url == file.as_uri() or problems.append(request.url))
            page.on("console", lambda message: problems.append(message.text))
            page.on("pageerror", lambda error: problems.append(error))
            page.goto(file.as_uri())
            return page

        yield visit
        browser.close()
    assert not problems


def test_the_controls_change_the_replies_the_code_and_the_front(evaluated, browse):
    page = browse(evaluated["output_dir"] / "report.html")
    rows = RunFolder(evaluated["output_dir"]).replies()

    def stored(title, name):
        return [
            r["replies"][0] + " […]" * r["cut"][0] for r in rows if (r["prompt_set"], r["tradeoff"]) == (title, name)
        ]

    assert stored("x", "lower-1_few-0") != stored("x", "lower-0_few-1")
    for title, position, name in ("x", "0", "lower-1_few-0"), ("x", "2", "lower-0_few-1"), ("y", "2", "lower-0_few-1"):
        page.select_option("#set", title)
        page.fill("#adapter", position)
        assert page.locator(".chosen .text").all_text_contents() == stored(title, name)
        assert page.locator(".base .text").all_text_contents() == stored(title, "base")
        assert page.locator("[id^=ring-]:visible").get_attribute("id").endswith(position)
    assert page.text_content("#code") == "model, tokenizer = align_mol.load('run', {'lower': 0.0, 'few': 1.0})"
    page.set_viewport_size({"width": 360, "height": 700})
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_hostile_text_stays_text_and_can_be_left_out(config, browse, command, monkeypatch, tmp_path):
    sampled, texts, in_turn = Chat.sampled, tiny.HOSTILE, cycle(tiny.HOSTILE)
    monkeypatch.setattr(Chat, "sampled", lambda chat, ids: sampled(chat, ids)._replace(text=next(in_turn), cut=False))
    config["objectives"]["c"] = {"labels": tiny.pairs("c")}
    config["evaluation"] = {"prompt_sets": {"odd": [*texts, *tiny.pool(30, 0, topic="t")]}}
    align_mol.run(config)
    run = config["output_dir"]
    page = browse(run / "report.html")
    page.select_option("#adapter", "3")
    assert set(texts) < set(page.locator(".prompt").all_text_contents())
    rows = [row for row in RunFolder(run).replies() if row["tradeoff"] == "base"]
    assert page.locator(".base .text").all_text_contents() == [row["replies"][0] for row in rows]
    assert {row["replies"][0] for row in rows} == set(texts)
    assert (page.title(), page.locator("img").count(), page.locator(".set svg").count()) == ("run: trade-offs", 0, 3)

    command("report", run, "--no-text", "--out", tmp_path / "shared.html")
    assert browse(tmp_path / "shared.html").locator(".set svg").count() == 3
    for file in tmp_path / "shared.html", *run.glob("adapters/*/README.md"), run / "results.csv":
        assert not any(word in file.read_text() for word in ("HYPERLINK", "doubly", "t29"))
    assert "exists already" in command("report", run, "--out", tmp_path / "shared.html", status=1)

    prompts = tiny.write_jsonl(tmp_path / "odd.jsonl", texts)
    assert command("generate", run, "--prompts", prompts).replace("\n", "").isprintable()
    command("generate", run, "--prompts", prompts, "--out", tmp_path / "replies.csv")
    with (tmp_path / "replies.csv").open(encoding="utf-8-sig", newline="") as file:
        assert not any(cell.startswith(tuple("=+-@\x1b0")) for row in csv.reader(file) for cell in row)
    rows = list(read_rows(tmp_path / "replies.csv"))
    assert [row["prompt"] for row in rows] == texts
    assert {row["response"] for row in rows} <= set(texts)


def test_the_table_and_the_picture_are_written(evaluated):
    figures = align_mol.evaluate(evaluated)
    rows = list(read_rows(evaluated["output_dir"] / "results.csv"))
    assert len(rows) == 3 * 4
    for row in rows:
        found = figures[row["prompt_set"]][row["tradeoff"]]
        assert (float(row["scores.few"]), float(row["win_rates.few.low"])) == (
            found["scores"]["few"]["mean"],
            found["win_rates"]["few"]["low"],
        )
    assert (evaluated["output_dir"] / "front.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("sets", [{}, {"one": ["x"]}])
def test_one_objective_and_few_or_no_prompts(config, browse, sets):
    align_mol.run(config | {"objectives": {"a": config["objectives"]["a"]}, "evaluation": {"prompt_sets": sets}})
    page = browse(config["output_dir"] / "report.html")
    assert (page.locator("svg").count(), page.locator("article").count()) == (1 + len(sets), len(sets))
