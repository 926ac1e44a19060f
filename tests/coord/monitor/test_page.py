"""The dashboard in headless Chromium."""

import re
import shutil
import signal
import subprocess
import sys

import pytest

from ftrt.coord.monitor.dashboard import Dashboard
from ftrt.launch import cli
from tests.coord.custom.test_manager_server import serve
from tests.coord.monitor.test_dashboard import scrape, status_of
from tests.coord.monitor.training import BATCH_S, BATCH_SIZE, BATCHES_PER_STEP, LoaderJob, replica
from tests.coord.serving import LONG
from tests.support.waiting import wait_until

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=30_000)

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
MISFITS = """() => {
    // The texts that leave the screen, or lie on top of another.
    const boxes = [], found = [];
    const texts = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
    while (texts.nextNode()) {
        const range = new Range(), node = texts.currentNode;
        range.selectNode(node);
        const layer = node.parentElement.closest("dialog, ol");
        for (const box of node.data.trim() ? range.getClientRects() : []) {
            const covers = (other) => other.layer === layer &&
                Math.min(box.right, other.box.right) - Math.max(box.left, other.box.left) > 1 &&
                Math.min(box.bottom, other.box.bottom) - Math.max(box.top, other.box.top) > 3;
            if (box.left < 0 || box.right > innerWidth || boxes.some(covers)) found.push(node.data);
            boxes.push({ box, layer });
        }
    }
    return boxes.length > 100 ? found : ["too little is shown"];
}"""
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="chromium is not on PATH")


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM, args=FLAGS)


@pytest.fixture
def page(browser):
    page, errors, urls = browser.new_page(), [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: urls.append(request.url))
    yield page
    page.close()
    assert not errors and all(url.startswith("http://127.0.0.1:") for url in urls)


def row(page, name):
    return page.locator("#replicas tr").filter(has=page.get_by_text(name, exact=True))


def cell(page, name, head):
    return row(page, name).locator(f"[data-head={head}]")


def setbacks(page, cause):
    return page.locator("#setbacks li").filter(has=page.get_by_text(cause, exact=True))


def chart(page, title):
    return page.locator("figure").filter(has=page.get_by_text(title, exact=True))


def number(locator):
    return float(re.search(r"[\d.]+", locator.inner_text().replace(",", ""))[0])


def headline_is(page, word, sentence=""):
    """Both at once, since the next status may have others."""
    expect(page.locator("header")).to_have_text(re.compile(rf"ftrt\s+{word}\s+.*{sentence}"))


def confirm(page, verb):
    page.get_by_role("button", name=f"{verb} replica", exact=True).click()


@pytest.fixture
def watch(bench, page):
    def open_page(address):
        board = bench.keep(Dashboard(address, "127.0.0.1:0"))
        page.goto(board.url)
        return board

    return open_page


@pytest.fixture
def printed(capfd):
    def ftrt_status(address):
        capfd.readouterr()
        assert cli.main(["status", "--lighthouse", address]) == 0
        return capfd.readouterr().out

    return ftrt_status


def test_a_hung_or_slow_replica_is_named_and_its_cost_stays(
    page, watch, printed, processes, tmp_path
):
    job = LoaderJob(processes, tmp_path)
    job.start_all(2, batches=2)  # too few for quotas to hide a slow replica
    board = watch(job.address)
    headline_is(page, "Training")

    job.trouble(1, "hang")
    reason = r"he others have waited [2-9]\.\d s for r1 to reach a collective of step \d+"
    headline_is(page, "Stalled", reason)
    expect(row(page, "r1").locator(".note")).to_have_text(re.compile(r"waiting for \d+ s"))
    expect(page.locator("#replicas .state")).to_have_text(["waiting", "lagging"])
    assert re.search(r"Stalled: the others have waited .* for r1 to reach", printed(job.address))
    metrics = scrape(board)
    assert metrics["ftrt_health", "stalled"] == 1 and metrics["ftrt_health", "training"] == 0
    assert metrics["ftrt_replica_lagging_seconds", "r1"] > 2
    assert metrics["ftrt_replica_lagging_seconds", "r0"] == 0

    job.trouble(1, "")
    expect(page.locator("#replicas .state")).to_have_text(["training"] * 2)
    wait = setbacks(page, "wait").filter(has_text="waited for r1").last
    expect(wait).not_to_contain_text("so far")
    assert len(re.findall(r"step \d", wait.inner_text())) == 1
    assert number(wait.locator("b")) >= 1.9 and number(page.locator("#cost")) >= 1.9
    assert status_of(board)["lost_s"] >= metrics["ftrt_lost_seconds",] > 1.9

    job.trouble(0, "slower")
    headline_is(page, "Slowed", r"he others wait 0\.\d+ s of each 0\.\d+ s step for r0")
    expect(row(page, "r0").locator(".note")).to_contain_text("slow")
    assert number(cell(page, "r1", "Waits")) > number(cell(page, "r0", "Waits")) + 25


def test_the_headline_tells_of_dropped_steps_and_missing_replicas(page, watch, processes, tmp_path):
    job = LoaderJob(processes, tmp_path, min_replicas=2)
    children = job.start_all(3, batches=1)  # which cannot be mended
    board = watch(job.address)
    children[2].kill()
    headline_is(page, "Short-handed", "2 of 3 replicas train, without r2")
    expect(page.locator("#verdict")).not_to_have_class(re.compile("training"))
    expect(setbacks(page, "death")).to_contain_text(
        re.compile("r2 is gone.* short-handed.* so far")
    )
    job.trouble(1, "fail")
    headline_is(page, "Dropping steps", "a flaky device")
    expect(page.locator("#cost-note")).to_contain_text("steps dropped")
    children[1].kill()
    headline_is(page, "Too few replicas", "1 alive, and min_replicas is 2")
    children[0].kill()
    headline_is(page, "Down", "o replica is alive")
    board.shutdown()
    headline_is(page, "No contact", "shut down before the job had finished")


def test_a_kill_needs_the_secret_and_is_recorded_as_an_act_with_its_cost(
    page, watch, printed, processes, tmp_path, monkeypatch
):
    monkeypatch.setenv("FTRT_SECRET", "open sesame")
    job = LoaderJob(processes, tmp_path, min_replicas=2)
    children = job.start_all(2)
    board, secret = watch(job.address), page.locator("#secret")
    expect(page.locator("#training")).to_have_text("2 of 2")

    page.get_by_label("Kill r0").click()
    secret.fill("open sesame")
    page.keyboard.press("Escape")
    expect(secret).to_have_value("")
    page.get_by_label("Kill r1").click()
    expect(page.locator("#consequence")).to_contain_text("stop until there are 2 again")
    secret.fill("a guess")
    confirm(page, "Kill")
    expect(page.locator("#refusal")).to_contain_text("not this job's FTRT_SECRET")
    assert children[1].process.is_alive() and secret.input_value() == ""
    secret.fill("open sesame")
    before = status_of(board)["time"]
    confirm(page, "Kill")
    expect(page.locator("#confirm")).to_be_hidden()
    assert secret.input_value() == ""
    children[1].process.join(30)
    assert children[1].process.exitcode == -signal.SIGKILL
    expect(row(page, "r1")).to_contain_text(re.compile("killed by an operator.*down"))
    expect(page.locator("#events")).to_contain_text("killing r1 at an operator's request")
    expect(page.locator("#events")).not_to_contain_text("connection closed")

    job.await_commit(job.start(1), [0, 1], times=2)
    kill = setbacks(page, "kill")
    expect(page.locator("#training")).to_have_text("2 of 2")
    expect(kill).to_have_text(re.compile(r"\d:\d\d.*killed by an operator.* s$"))
    for state in ("down", "training"):
        expect(row(page, "r1").locator(f".track .{state}").last).to_be_visible()
    expect(chart(page, "loss").locator(".marks .operator")).to_be_visible()
    status = status_of(board)
    (setback,) = (s for s in status["setbacks"] if s["cause"] == "kill")
    down_s = status["replicas"][1]["seconds"]["down"]
    assert before < setback["time"] and down_s / 2 < setback["lost_s"] < status["time"] - before
    assert number(kill.locator("b")) == pytest.approx(setback["lost_s"], abs=0.51)
    assert "death" not in status["cost_by_cause"]
    assert scrape(board)["ftrt_cost_seconds", "kill"] == pytest.approx(setback["lost_s"])
    assert re.search(r" kill +\d+ +[\d.]+ s +r1 is gone \(killed by an op", printed(job.address))


def test_a_frozen_replica_is_not_called_killed_until_it_has_ended(page, watch, processes, tmp_path):
    job = LoaderJob(processes, tmp_path, heartbeat_timeout_ms=2500)
    frozen = job.start_all(2)[1]
    watch(job.address)
    page.get_by_label("Kill r1").click()
    expect(page.locator("#order")).to_be_enabled()
    frozen.signal(signal.SIGSTOP)
    confirm(page, "Kill")
    expect(page.locator("#refusal")).to_contain_text("it has not ended")
    expect(row(page, "r1")).to_contain_text(re.compile("but it has not ended.*down"))
    expect(setbacks(page, "kill")).to_contain_text("it has not ended")
    assert frozen.process.is_alive()
    frozen.signal(signal.SIGCONT)
    frozen.process.join(30)
    assert frozen.process.exitcode == -signal.SIGKILL


def test_the_dialog_kills_only_the_process_that_it_showed_and_once(bench, page, watch, processes):
    def start():
        child = processes.start(serve, bench.address, "victim")
        wait_until(lambda: bench.states() == {"victim": "waiting"})
        return child

    def restart(child):
        child.kill()
        wait_until(lambda: bench.states() == {"victim": "down"})
        return start()

    watch(bench.lighthouse())
    first = start()
    page.get_by_label("Kill victim").dblclick()
    expect(page.locator("#order")).to_be_enabled()
    second = restart(first)
    expect(page.locator("#refusal")).to_contain_text("a new one has its name")
    expect(page.locator("#order")).to_be_disabled()
    page.get_by_role("button", name="Close").click()

    # The same, when the page has not yet heard of the restart.
    page.get_by_label("Kill victim").click()
    expect(page.locator("#order")).to_be_enabled()
    held = []
    with page.expect_request("**/status.json"):
        page.route("**/status.json", lambda route: held.append(route))
    third = restart(second)
    confirm(page, "Kill")
    expect(page.locator("#refusal")).to_contain_text("no longer connected")
    with page.expect_response("**/status.json"):
        page.unroute("**/status.json")
    expect(page.locator("#refusal")).to_contain_text("a new one has its name")
    page.get_by_role("button", name="Close").click()
    assert third.process.is_alive() and "kill" not in bench.status().event_counts

    posts = []
    page.on("request", lambda request: posts.append(request.method == "POST"))
    page.get_by_label("Kill victim").click()
    page.get_by_role("button", name="Kill replica").dblclick()
    expect(row(page, "victim").locator(".state")).to_have_text("down")
    assert sum(posts) == bench.status().event_counts["kill"] == 1


def test_curves_quotas_a_checkpoint_a_drain_and_a_fallback(
    page, watch, printed, processes, tmp_path
):
    job = LoaderJob(processes, tmp_path)
    job.trouble(1, "slow")
    children = job.start_all(2, checkpoints=tmp_path / "saved")
    board = watch(job.address)
    expect(cell(page, "r1", "Quota")).to_have_text("1")
    expect(cell(page, "r0", "Quota")).to_have_text("5")
    assert number(cell(page, "r1", "Batch")) >= 5000 * BATCH_S > number(cell(page, "r0", "Batch"))
    expect(page.locator("#saved")).to_have_text("5")
    expect(page.locator("#saved-note")).to_contain_text("s ago")
    expect(page.locator("figcaption bdi")).to_have_text(
        ["Samples per second", "<b>step</b>", "loss"]
    )
    expect(chart(page, "loss").locator("path")).to_have_attribute("d", re.compile("L.*L"))
    chart(page, "loss").locator(".plot").scroll_into_view_if_needed()
    chart(page, "loss").locator(".plot").hover(position={"x": 2, "y": 2})
    expect(chart(page, "loss").locator("figcaption b")).to_contain_text("step 1, ")

    status, metrics, text = status_of(board), scrape(board), printed(job.address)
    job.await_commit(children[0], [0, 1], times=len(children[0].told))
    told = {step: means for step, means, _ in children[0].told}
    assert all(told[step]["loss"] == loss for _, step, loss in status["curves"]["loss"])
    assert (
        told[round(metrics["ftrt_recorded", "<b>step</b>"]) + 1]["loss"]
        == (metrics["ftrt_recorded", "loss"])
    )
    samples = BATCH_SIZE * BATCHES_PER_STEP
    assert status["samples_per_second"] == pytest.approx(samples * status["steps_per_second"])
    assert metrics["ftrt_samples_per_second",] > 0 and metrics["ftrt_replica_quota", "r1"] == 1
    assert metrics["ftrt_replica_batch_seconds", "r1"] >= 5 * BATCH_S
    assert metrics["ftrt_checkpoint_step",] == 5
    assert 0 < metrics["ftrt_checkpoint_age_seconds",] < status["time"] - status["started"] + 30
    for fact in ("samples a second", "Recorded at step .* loss", r"checkpoint: step 5, \d+ s ago"):
        assert re.search(fact, text), text
    assert re.search(r"^r1 .* ago +0\.\d+ s +1 ", text, re.MULTILINE), text

    job.trouble(0, "fail")
    headline_is(page, "Slowed", "recent steps had to be mended.*a flaky device")
    job.trouble(0, "")
    expect(page.locator("#cost-note")).to_have_text(re.compile(r"^\d+ steps mended$"))

    page.get_by_label("Drain r1").click()
    confirm(page, "Drain")
    expect(row(page, "r1")).to_contain_text(re.compile("drained by an operator.*left"))
    expect(page.locator("#training")).to_have_text("1 of 1")
    assert not status_of(board)["short_handed_s"]

    page.get_by_label("Kill r0").click()
    expect(page.locator("#consequence")).to_contain_text("everything since step 5 will be lost")
    confirm(page, "Kill")
    headline_is(page, "Down")
    before, counted_s = status_of(board), scrape(board)["ftrt_committed_seconds_total",]
    job.start(0, checkpoints=tmp_path / "saved")
    undone = before["step"] - 5
    expect(setbacks(page, "fallback")).to_contain_text(f"from step {before['step']} to 5")
    expect(page.locator("#cost-note")).to_contain_text(f"{undone} steps undone")
    expect(chart(page, "loss").locator(".marks i[title*='went back']")).to_be_visible()
    status = status_of(board)
    assert status["undone_s"] == pytest.approx(before["committed_s"] * undone / before["step"])
    assert status["lost_s"] > before["lost_s"] + status["undone_s"]
    assert status["fault_cost_s"] > before["fault_cost_s"] + status["undone_s"]
    assert scrape(board)["ftrt_committed_seconds_total",] >= counted_s - 1e-9

    expect(page.locator("#step")).not_to_have_text("5")
    page.get_by_label("Drain r0").click()  # the last holder, which saves after it has left
    confirm(page, "Drain")
    headline_is(page, "Stopped", "before the job's end")
    expect(page.locator("#saved")).to_have_text(page.locator("#step").inner_text())


@pytest.mark.parametrize(
    ("code", "word", "sentence"),
    [(0, "Finished", "at step 37"), (3, "Failed", "to restart .replica 0 exited with status 3")],
)
def test_a_job_whose_launcher_has_exited_shows_how_it_ended(page, tmp_path, code, word, sentence):
    (tmp_path / "train.py").write_text(
        f"""
import os, sys, time, ftrt
with ftrt.Manager(state={{}}) as manager:
    while not os.path.exists("watched"):
        time.sleep(0.01)
    while manager.current_step() < 37:
        manager.start_quorum()
        manager.should_commit()
os._exit({code})
"""
    )
    words = [sys.executable, "-m", "ftrt", "run", "--replicas", "1", "--dashboard", "127.0.0.1:0"]
    options = {"cwd": tmp_path, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*words, "--max-restarts", "0", "train.py"], **options) as launcher:
        try:
            url = next(
                m[1] for line in launcher.stderr if (m := re.search(r"board at (\S+)", line))
            )
            page.goto(url)
            expect(row(page, "replica_0")).to_be_visible()
            with page.expect_event("requestfailed"):  # so that no poll happens to see the end
                page.route("**/status.json", lambda route: route.abort())
            (tmp_path / "watched").touch()
            assert launcher.wait(60) == code
        finally:
            launcher.terminate()
    headline_is(page, word, sentence)
    expect(page.locator("#training")).to_have_text("none")
    expect(page.locator("#training-note")).to_have_text("1 has left")
    expect(page.locator("#step")).to_have_text("37")
    expect(page.locator("body")).not_to_have_class(re.compile("stale"))


def test_on_a_phone_nothing_overflows_and_no_two_labels_are_alike(
    bench, page, watch, processes, tmp_path
):
    page.set_viewport_size({"width": 340, "height": 700})
    address = bench.lighthouse(heartbeat_timeout_ms=600_000, min_replicas=99)
    client, long = bench.client(), "x" * 200
    names = [
        f"{long}1",
        f"{long}2",
        f"{long}3{long}",
        f"{long}4{long}",
        "a b",
        "a  b",
        "a b ",
        "a\tb",
    ]
    for name in names:
        client.heartbeat(name)
    for _ in range(2):
        processes.start(replica, "twin", address, tmp_path / "stop")
    watch(address)
    labels = page.locator("#replicas bdi")
    expect(labels).to_have_count(len(names) + 2)
    texts = labels.all_inner_texts()
    assert len(set(texts)) == len(texts) and max(map(len, texts)) < 60
    assert all(any(digit in text for text in texts if "xx" in text) for digit in "1234")
    page.get_by_label("Kill rtwin", exact=True).click()
    for width in (340, 800, 1250):
        page.set_viewport_size({"width": width, "height": 700})
        assert page.evaluate(MISFITS) == [], width


def test_a_thousand_replicas_with_the_troubled_first_and_markup_as_text(bench, page):
    board = bench.keep(Dashboard(bench.lighthouse(heartbeat_timeout_ms=600_000), "127.0.0.1:0"))
    client, markup = bench.client(), "<img src=x onerror=alert(1)><u>"
    client.quorum(markup, LONG, data={"note": markup})
    for index in range(999):
        client.heartbeat(f"replica {index}")
    page.goto(board.url)
    expect(page.locator("#shown")).to_contain_text("1 to 50 of 1,000")
    expect(page.locator("#replicas bdi").nth(10)).to_have_text("replica 10")
    page.get_by_role("button", name="Next").click()
    expect(page.locator("#replicas bdi").first).to_have_text("replica 50")
    page.get_by_label("Filter").fill("Training")
    expect(page.locator("#replicas bdi")).to_have_text([markup])
    expect(page.locator("#replicas small:visible")).to_have_text(f'{{"note":"{markup}"}}')
    assert page.locator("img, u").count() == 0


def test_another_site_cannot_kill(bench, page, processes):
    board = bench.keep(Dashboard(bench.lighthouse(), "127.0.0.1:0"))
    other_site = bench.keep(Dashboard(bench.address, "127.0.0.1:0"))
    processes.start(serve, bench.address, "victim")
    wait_until(bench.states)
    page.route(other_site.url, lambda route: route.fulfill(body="<p>", content_type="text/html"))
    attack = """async (url) => {
        const order = { method: "POST", body: '{"replica_id": "victim"}' };
        const headers = { "Content-Type": "application/json" };
        await fetch(url, { ...order, headers, mode: "no-cors" }).catch(() => {});
        await fetch(url, { ...order, headers }).catch(() => {});
    }"""
    page.goto(other_site.url)
    page.evaluate(attack, board.url + "kill")
    assert bench.states() == {"victim": "waiting"}
    page.goto(board.url)
    page.evaluate(attack, board.url + "kill")  # the same requests work from its own page
    wait_until(lambda: bench.states() == {"victim": "down"})
