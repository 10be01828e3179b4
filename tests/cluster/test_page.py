"""The status page, in a real browser. Each test leaves screenshots in its cluster's folder."""

import json
import re
import shutil
import urllib.error
import urllib.request

import pytest
from playwright.sync_api import expect, sync_playwright

import regatta
from tests.cluster.jobs import small_job
from tools.processes import until

MARKUP = "<img src=x onerror=\"document.title='run'\">"
expect.set_options(timeout=30_000)


@pytest.fixture
def page():
    if not (program := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    # It can reach nothing but the coordinator.
    flags = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=flags)
        page, errors = browser.new_page(viewport={"width": 1200, "height": 1180}), []
        page.on("pageerror", lambda error: errors.append(error.message))
        page.on("console", lambda message: errors.append(message.text))
        yield page
        assert not errors and page.locator("img").count() == 0
        browser.close()


def visit(page, cluster, fragment=""):
    page.goto(f"http://{cluster.processes['coordinator'].addresses()[1]}/#{fragment}")


def check_narrow(page, cluster, name):
    """Nothing has to be scrolled sideways on a phone, and the charts keep their text's size."""
    page.screenshot(path=cluster.folder / f"{name}.png", full_page=True)
    page.set_viewport_size({"width": 400, "height": 800})
    fits = """() => {
        const all = (selector) => [...document.querySelectorAll(selector)];
        return all("html, section").every((e) => e.scrollWidth <= e.clientWidth)
            && all("#loss svg").every((e) => e.viewBox.baseVal.width < 400);
    }"""
    until(lambda: page.evaluate(fits), "a page that fits")
    page.screenshot(path=cluster.folder / f"{name}-narrow.png", full_page=True)
    page.set_viewport_size({"width": 1200, "height": 1180})


def hover_at_end(page, section):
    chart = page.locator(f"#{section} svg")
    chart.hover(position={"x": chart.bounding_box()["width"] - 9, "y": 60})
    return page.locator("#tip")


def test_a_job_shows_its_curves_a_lost_site_the_quorum_and_trust(cluster, page):
    cluster.start_coordinator()
    workers = cluster.start_workers(3)
    strategy = {"personalized": {"rounds": 10**6, "local_steps": 300, "trust": {"weights": {}}}}
    job_id = cluster.submit(small_job(count=3, minimum=2, strategy=strategy, name=MARKUP))
    queued = cluster.submit(small_job(workers={"devices": ["H100"]}))
    cluster.reach(job_id, 3)

    def phases_of(worker):
        shown = json.loads(cluster.scrape("coordinator", f"/api/jobs/{job_id}"))
        return [span[0] for span in shown["timeline"].get(worker, [])]

    # Timelines are sampled, so a worker can train for a round without being seen to.
    until(lambda: "training" in phases_of("w1"), "a sample of w1's training")
    workers[2].kill()
    cluster.until(job_id, lambda s: s["omitted_shards"] >= 2)
    workers[1].kill()
    cluster.until(job_id, lambda s: "w1" in s["waiting_for"] and not s["quorum"]["formed"])

    visit(page, cluster)
    expect(page.locator("tr", has_text=queued)).to_contain_text(re.compile("queued #1.*H100"))
    page.locator("#jobs").get_by_role("link", name=job_id).click()
    expect(page.locator("#job h2")).to_contain_text(MARKUP)
    expect(page).to_have_title(f"{job_id} - Regatta")
    expect(page.locator("#timeline")).to_contain_text(
        re.compile("w1: training for.*w1: failed for")
    )
    expect(page.locator("#quorum")).to_contain_text(
        re.compile("not formed.*w1 closed its connection")
    )
    expect(page.locator("#job")).to_contain_text(re.compile("Waiting for.*It survived 2 failures"))
    status = cluster.status(job_id)
    assert (
        len(page.locator("#loss polyline.training").get_attribute("points").split())
        == status["round"]
    )
    accuracy = re.search(r"test ([\d.]+)%", page.inner_text("#figure"))[1]
    assert float(accuracy) == pytest.approx(100 * status["eval"]["accuracy"], abs=0.06)
    [left_out] = (shard for shard in status["left_out"] if shard["worker"] == "w2")
    expect(page.locator("#sites")).to_contain_text(
        re.compile(f"w2 [\\d.%]+, absent in {left_out['rounds']} of")
    )
    expect(hover_at_end(page, "sites")).to_contain_text("w2: absent")
    shown = re.findall(r"takes ([\d.]+) from", page.text_content("#trust"))
    assert list(map(float, shown)) == pytest.approx(
        [share for row in status["trust"] for share in row], abs=6e-4
    )
    check_narrow(page, cluster, "job")


def test_two_jobs_share_a_chart_of_any_figure_with_values_on_hover(cluster, page):
    cluster.start_coordinator()
    cluster.start_workers(2)
    jobs = [
        small_job(4, optimizer={"adam": {"lr": lr}}, evaluation={"metrics": ["f1"]})
        for lr in (1e-4, 3e-4)
    ]
    first, second = (cluster.train(job).summary for job in jobs)
    visit(page, cluster, first["id"])
    page.select_option("#metric", "f1")
    page.select_option("#versus", second["id"])
    expect(page.locator("#figure polyline")).to_have_count(2)
    # The address has all of that.
    page.reload()
    expect(page.locator("#figure polyline")).to_have_count(2)
    tip = hover_at_end(page, "figure").inner_text()
    assert "round 4" in tip
    for job in (first, second):
        assert float(re.search(rf"{job['id']} test: ([\d.]+)", tip)[1]) == pytest.approx(
            job["eval"]["metrics"]["f1"], rel=1e-3
        )
    assert page.locator("#settings .differs").all_inner_texts() == [
        "optimizer.adam.lr",
        "0.0001",
        "0.0003",
    ]
    page.select_option("#metric", "lr")
    expect(page.locator("#figure")).to_contain_text("training 0.0003")
    check_narrow(page, cluster, "two")


@pytest.mark.parametrize("partition", ["strided", "local"])
def test_a_trainers_output_is_shown_as_text_where_the_site_allows_it(cluster, page, partition):
    cluster.start_coordinator()
    cluster.start_workers(1, "--allow-scripts")
    (cluster.folder / "loud.py").write_text(f"for line in range(60): print(line, {MARKUP!r})")
    job = {"model": {"script": {"path": "loud.py"}}, "strategy": {"fedavg": {}}}
    job_id = cluster.submit(job | {"data": {"partition": {partition: {}}}})
    cluster.until(job_id, lambda status: status["state"] == "failed")
    visit(page, cluster, job_id)
    expect(page.locator("#events")).to_contain_text("task_failed")
    assert (f"w0 | 59 {MARKUP}" in page.text_content("#output")) == (partition == "strided")


def test_five_hundred_jobs_can_be_found_also_on_a_phone(cluster, page):
    cluster.start_coordinator()
    with regatta.Client(cluster.address) as client:
        ids = [
            client.submit(small_job(name=f"a sweep with a long name, number {i}"))
            for i in range(500)
        ]
        client.cancel(ids[7])
    visit(page, cluster)
    rows = page.locator("#jobs a")
    expect(rows).to_have_count(50)
    check_narrow(page, cluster, "list")
    for count in (200, 500):
        page.click("#more")
        expect(rows).to_have_count(count)
    page.fill("#find", "number 499")
    expect(rows).to_have_text([ids[499]])
    page.fill("#find", "")
    page.select_option("#state", "cancelled")
    expect(rows).to_have_text([ids[7]])


def test_the_page_changes_nothing_and_answers_only_to_this_machines_names(cluster):
    address = cluster.start_coordinator().addresses()[1]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for path, method, host, code in (
        ("/api/cluster", "POST", address, 404),
        ("/api/jobs/none", "GET", address, 404),
        ("/../regatta.db", "GET", address, 404),
        ("/api/cluster", "GET", "elsewhere.example", 403),
    ):
        request = urllib.request.Request(
            f"http://{address}{path}", b"", {"Host": host}, method=method
        )
        with pytest.raises(urllib.error.HTTPError) as refusal:
            direct.open(request, timeout=10)
        assert refusal.value.code == code


def test_a_long_jobs_curve_is_thinned_and_ends_at_its_last_round(cluster):
    cluster.start_coordinator()
    cluster.start_workers(1)
    job = small_job(401, 1, fedavg={"local_steps": 1}, evaluation={"every_rounds": 0})
    job_id = cluster.train(job).summary["id"]
    points = json.loads(cluster.scrape("coordinator", f"/api/jobs/{job_id}"))["rounds"]
    assert [point["round"] for point in points] == list(range(1, 402, 2))
    job_id = cluster.train(job | {"evaluation": {"every_rounds": 50}}).summary["id"]
    points = json.loads(cluster.scrape("coordinator", f"/api/jobs/{job_id}"))["rounds"]
    assert [point["round"] for point in points if "test" in point] == [*range(50, 401, 50), 401]
