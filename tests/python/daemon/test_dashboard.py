"""The dashboard, in headless Chromium. Screenshots are left in each test's temporary directory."""

import io
import json
import re
import shutil
import socket
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from PIL import Image
from selenium import webdriver
from selenium.webdriver.support.select import Select
from support.frameworks import Training
from support.harness import Command, Daemon, free_port, gradsyncctl, run_ranks, try_ranks, wait_for
from support.stock_client import HOSTILE, ScriptedJob

import gradsync
from gradsync._base.load import program

PARAMETERS = [f"layers.{layer}.{kind}" for layer in range(12) for kind in ["weight", "bias"]]


@pytest.fixture(scope="module")
def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    for flag in [
        "--headless",
        "--no-sandbox",
        "--disable-dev-shm-usage",
        "--disable-background-networking",
        "--no-proxy-server",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        "--window-size=1280,1400",
    ]:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as driver:
        yield driver


@pytest.fixture
def browser(chromium, tmp_path):
    chromium.get_log("browser")
    yield chromium
    chromium.save_screenshot(tmp_path / "dashboard.png")
    chromium.get("about:blank")


def text_of(browser, section):
    return browser.execute_script(
        "return document.getElementById(arguments[0])?.textContent ?? ''", section
    )


def shows(browser, section, *phrases):
    wait_for(lambda: all(phrase in text_of(browser, section) for phrase in phrases))


def open_first_job(browser):
    wait_for(
        lambda: browser.execute_script(
            "const a = document.querySelector('td a'); a?.click(); return !!a"
        )
    )


def test_it_follows_a_job_from_start_to_end(browser, tmp_path):
    (tmp_path / "token").write_text("admin-0123456789abcdef")
    with Daemon("--admin-token-file", tmp_path / "token") as daemon:
        browser.get(daemon.dashboard.replace("//", "//me:admin-0123456789abcdef@"))
        shows(browser, "live", "None.")
        with ScriptedJob(daemon.address, "followed", ranks=3, parameters=PARAMETERS) as job:
            open_first_job(browser)
            shows(browser, "lateness", "No steps yet.")
            for _ in range(200):
                job.step(unused=lambda rank: PARAMETERS[22:] + PARAMETERS[2:4] * (rank == 1))
            shows(browser, "summary", "running", "3 ranks", "200 steps")
            shows(browser, "lateness", "step 72", "step 199")
            shows(browser, "phases", "rank 27.5 ms")
            shows(browser, "buckets", "4.0 ms, rank 0")
            shows(browser, "missing", "layers.112never usedranks 0-2", "layers.12200 of 200rank 1")
            Select(browser.find_element("name", "steps")).select_by_value("overview")
            shows(browser, "lateness", "steps 1-4")
            job.fail(2, "ValueError: bad batch")
        shows(browser, "findings", "error: rank-left", "ValueError: bad batch")
        shows(browser, "ranks", "rank 2 (node-0)raised")
        assert browser.get_log("browser") == []
    shows(browser, "problem", "does not answer")
    assert "followed" in text_of(browser, "summary")


def test_one_slow_rank_in_1024_can_be_seen(browser, daemon):
    with ScriptedJob(daemon.address, "wide", ranks=1024, parameters=PARAMETERS) as job:
        for _ in range(6):
            job.step(input_us=lambda rank: 9_000_000 if rank == 777 else 1000)
    browser.get(daemon.login + "#job=wide")
    shows(browser, "lateness", "the latest of 16 ranks")
    assert text_of(browser, "phases").split("rank ")[1].startswith("777")
    assert "ranks 0-1023" in text_of(browser, "ranks")
    assert text_of(browser, "findings") == "FindingsNone."
    assert browser.execute_script("return document.body.scrollHeight") < 1600
    canvas = browser.find_element("tag name", "canvas")
    picture = Image.open(io.BytesIO(canvas.screenshot_as_png)).convert("RGB")
    hot = [y for y in range(picture.height) if picture.getpixel((99, y))[2] < 100]
    assert len(hot) >= 3 and all(abs(y / picture.height - 777 / 1024) < 0.02 for y in hot)
    offset = hot[len(hot) // 2] - picture.height // 2
    webdriver.ActionChains(browser).move_to_element_with_offset(canvas, 0, offset).perform()
    shows(browser, "reading", "rank 777", "9.0 s late")


def test_names_stay_text(browser, daemon):
    with ScriptedJob(daemon.address, HOSTILE, parameters=[HOSTILE, "b"], model=HOSTILE) as job:
        for _ in range(3):
            job.step(unused=lambda rank: [HOSTILE])
        job.fail(1, HOSTILE)
    browser.get(daemon.login)
    shows(browser, "ended", HOSTILE)
    assert not browser.find_elements("tag name", "img")
    open_first_job(browser)
    for section in ["summary", "findings", "buckets", "missing", "ranks"]:
        shows(browser, section, "<img src=x")
    assert not browser.find_elements("tag name", "img") and browser.get_log("browser") == []


def train_sharded(rank):
    Training("FSDP2").train(20, routes=[0])


def test_it_shows_a_model_that_is_only_watched(browser, daemon):
    run_ranks(train_sharded, 2, env=daemon.env)
    browser.get(daemon.login)
    open_first_job(browser)
    shows(browser, "summary", "20 steps")
    shows(browser, "lateness", "step 19")
    shows(browser, "phases", "rank 1")
    shows(browser, "buckets", "No buckets: it runs under FSDP2.")
    shows(browser, "missing", "experts.12never used")


@pytest.fixture
def own_host(tmp_path):
    """The variables of a user who has run no job yet."""
    return {"GRADSYNC_HISTORY": str(tmp_path / "history"), "XDG_RUNTIME_DIR": str(tmp_path)}


@contextmanager
def own_dashboard(env, *flags):
    """Runs `gradsyncctl dashboard`, and gives what it has printed."""
    server = Command(program("gradsyncctl"), "dashboard", *flags, env=env)
    try:
        yield wait_for(server.output_so_far)
    finally:
        server.process.terminate()
        server.wait()


def train_until_told(rank, signal_file):
    model = gradsync.DistributedDataParallel(torch.nn.Linear(1, 1))
    for _ in range(3):
        model(torch.ones(1)).backward()
    wait_for(signal_file.exists)
    if rank == 1:
        raise ValueError("bad batch")
    model(torch.ones(1)).backward()


def test_gradsyncctl_serves_jobs_that_have_their_own_coordinators(browser, own_host, tmp_path):
    with own_dashboard(own_host) as printed, ThreadPoolExecutor() as pool:
        url, port = re.search(r"http://127.0.0.1:(\d+)/\S+", printed).group(0, 1)
        assert re.search(rf"ssh -N -L {port}:127.0.0.1:{port} \S+@{socket.gethostname()}", printed)
        browser.get(url)
        shows(browser, "ended", "None.")
        for name in ["first", "second"]:
            env = {**own_host, "GRADSYNC_JOB": name}
            pool.submit(try_ranks, train_until_told, 2, tmp_path / name, env=env)
        try:
            shows(browser, "live", "first", "second")
            (tmp_path / "first").touch()
            shows(browser, "ended", "first", "rank-left")
            browser.get(url + "#job=second")
            shows(browser, "summary", "running", "3 steps")
        finally:
            (tmp_path / "first").touch()
            (tmp_path / "second").touch()
        pool.shutdown()
        shows(browser, "findings", "error: rank-left", "ValueError: bad batch")
        browser.get(url + "#job=first")
        shows(browser, "summary", "first", "stopped")
        shows(browser, "lateness", "step 2")


def test_gradsyncctl_serves_nothing_without_its_token(own_host):
    port = free_port()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with own_dashboard(own_host, "--json", "--port", port) as printed:
        url = json.loads(printed)["url"]
        assert json.load(opener.open(url + "api/jobs"))["jobs"] == []
        for wrong in [f"http://127.0.0.1:{port}/", url[:-2] + "x/", url[:-1]]:
            with pytest.raises(urllib.error.HTTPError, match="403"):
                opener.open(wrong + "api/jobs")
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.2", port))
        second = gradsyncctl("dashboard", "--port", port, env=own_host)
        assert second.returncode == 1 and f":{port}" in second.stderr
    assert gradsyncctl("dashboard", "--port", 70000).returncode == 2
    assert "has no" in gradsyncctl("dashboard", "--data-dir", own_host["XDG_RUNTIME_DIR"]).stderr
