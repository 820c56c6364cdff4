"""The status page in Chromium. `make test-page` runs this."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from robust_tpu import StallReport
from robust_tpu.status import page, summary
from tests.status.jobs import FINISH, HANG, Job

HOSTILE = "<script>document.title = 'owned'</script><img src=x>"
# The words whose letters lie on more than one line, although they would fit on one.
SPLIT_WORDS = """() => {
    const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), split = [];
    while (walker.nextNode()) {
        for (const word of walker.currentNode.data.matchAll(/(?<![^ ])[A-Za-z]{2,20}(?![^ ])/g)) {
            const range = new Range();
            range.setStart(walker.currentNode, word.index);
            range.setEnd(walker.currentNode, word.index + word[0].length);
            if (new Set([...range.getClientRects()].map(box => box.top)).size > 1) split.push(word[0]);
        }
    }
    return split;
}"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture(scope="module")
def failed_pod(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pod") / "a_folder_with_a_name_that_is_far_too_long_for_any_phone_to_show"
    job = Job().start().train(60).save().train(40).stay(50).end(HANG).start(60, wait=5).train(60).save().end(FINISH)
    job.start(120, wait=86_400, run="next").train(30).stay(50)
    job.end(
        HANG, cause=HOSTILE, gave_up="--max-restarts is 0", error_source="/home/me/train.py:33 in batches", final=True
    )
    job.write(folder, hosts=3, culprit=1)
    stacks = {"main": ["/home/me/train.py:33 in batches: yield queue.get()"]}
    (folder / "stall-1.json").write_text(StallReport("step", 9, 8, advice="Feed the queue.", stacks=stacks).to_json())
    return page.render(summary.summarize(str(folder)))


def show(browser, text, width=1200, **settings):
    tab = browser.new_page(viewport={"width": width, "height": 900}, **settings)
    tab.set_content(text)
    return tab


def style(tab, selector, name):
    return tab.locator(selector).first.evaluate(f"element => getComputedStyle(element).{name}")


def test_a_failed_pod_shows_its_culprit_first_with_the_line_the_stack_and_what_to_try(browser, failed_pod):
    tab = show(browser, failed_pod)
    top = tab.locator(".failure")
    assert top.bounding_box()["y"] < 200
    for text in ("host 1 is waiting for input", "train.py:33", "--max-restarts is 0", "Feed the queue.", "queue.get()"):
        assert text in top.inner_text()
    assert [row.inner_text().split("\n")[0].split("\t")[0] for row in tab.locator(".culprit").all()] == [
        "host 1 (culprit)"
    ] * 2


def test_it_tells_the_time_numbers_the_attempts_and_labels_a_long_gap(browser, failed_pod):
    tab = show(browser, failed_pod, timezone_id="UTC")
    text = tab.inner_text("body")
    assert "Written at 20" in text
    assert "last heartbeat" in text
    assert tab.locator(".labels span").all_inner_texts() == ["1", "2", "3", "24 h 0 min"]
    assert tab.locator(".attempts td[data-name='time lost']").all_inner_texts() == [
        "1 min 40 s",
        "15.0 s",
        "1 min 30 s",
    ]
    assert tab.locator(".lane .bar .steps_kept").first.bounding_box()["width"] > 50


def test_the_chart_shows_lost_steps_and_stalls(browser, failed_pod):
    lines = show(browser, failed_pod).locator("polyline").all()
    assert [line.get_attribute("class") for line in lines[:4]] == ["steps_kept", "redone_steps", "stalls", "steps_kept"]
    assert lines[2].bounding_box()["height"] < lines[1].bounding_box()["height"]


def test_a_jobs_text_stays_text(browser, failed_pod):
    tab = show(browser, failed_pod)
    assert HOSTILE in tab.inner_text(".attempts")
    assert tab.locator("script, img").count() == 0


@pytest.mark.parametrize("width", [390, 800, 1200])
def test_nothing_scrolls_sideways_and_no_word_is_split(browser, failed_pod, width):
    tab = show(browser, failed_pod, width)
    assert tab.evaluate("document.documentElement.scrollWidth") <= width
    assert tab.evaluate(SPLIT_WORDS) == []


def test_dark_mode_is_dark(browser, failed_pod):
    tab = show(browser, failed_pod, color_scheme="dark")
    assert (style(tab, "body", "backgroundColor"), style(tab, "body", "color")) == (
        "rgb(17, 21, 26)",
        "rgb(230, 237, 243)",
    )


def test_forced_colours_leave_the_bars_and_the_chart(browser, failed_pod):
    tab = show(browser, failed_pod, forced_colors="active")
    assert style(tab, ".bar .steps_kept", "backgroundColor") == style(tab, "polyline", "stroke") == "rgb(0, 158, 115)"


def test_rows_that_are_left_out_get_a_note(browser, tmp_path):
    job = Job()
    for attempt in range(520):
        job.start(attempt, startup=1, wait=300).train(1).save().end()
    tab = show(browser, page.render(summary.summarize(job.write(tmp_path))), 390)
    assert "The first 20 attempts are left out" in tab.inner_text("body")
    assert tab.evaluate("document.documentElement.scrollWidth") <= 390
