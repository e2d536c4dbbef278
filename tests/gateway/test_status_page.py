"""The page at `/`, in Chromium."""

import asyncio
import json
import os
import re
import signal
from contextlib import AsyncExitStack

import pytest
from playwright.async_api import async_playwright, expect

from baton_core.network import free_port
from baton_core.process import Drain
from tests.gateway.harness import dsml, gateway, running
from tests.support.checkpoints import RECALL
from tests.support.mesh import serve
from tests.support.programs import program
from tests.support.proxy import proxy
from tests.support.waiting import eventually, wait_for
from tools.recall_model.task import draw_case

pytestmark = pytest.mark.slow
expect.set_options(timeout=30_000)

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
NO_ANSWER = "The gateway does not answer."
NOT_ZERO = re.compile("[1-9]")
LONG_NAME = "deepseek-ai/DeepSeek-V3.2-Speciale"
PHONE = {"width": 360, "height": 740}

HURRY = "const later = setTimeout; setTimeout = (act, delay) => later(act, delay / 5);"
# For each element that has text of its own: that text, its colour, and the colour behind it.
COLOURS = """() => [...document.querySelectorAll("header *, main *")]
  .filter((node) => node.checkVisibility() && !node.disabled)
  .filter((node) => [...node.childNodes].some((child) => child.data?.trim()))
  .map((node) => {
    let back = node;
    while (getComputedStyle(back).backgroundColor === "rgba(0, 0, 0, 0)") back = back.parentNode;
    return [node.textContent, getComputedStyle(node).color, getComputedStyle(back).backgroundColor];
  })"""


@pytest.fixture
async def page():
    """Any error of a script, and anything that the page's policy blocks, fails the test."""
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program("chromium"))
        page = await browser.new_page(viewport={"width": 1400, "height": 800})
        faults = []
        await page.add_init_script(HURRY)
        page.on("pageerror", faults.append)
        page.on("console", lambda message: faults.append(message.text))
        yield page
        assert [fault for fault in faults if "Failed to load resource" not in str(fault)] == []


async def say(page, text):
    await page.get_by_label("Message").fill(text)
    await page.keyboard.press("Enter")


async def sign_in(page, key):
    await page.get_by_label("API key").fill(key)
    await page.get_by_role("button", name="Connect").click()


def figure(page, title):
    return page.locator("#figures > div", has_text=title).locator("strong")


def url_of(http):
    return str(http.base_url).rstrip("/")


def last_reply(page):
    return page.locator(".assistant").last


async def answered(page, text):
    await say(page, text)
    await expect(page.locator(".user").last).to_have_text(text)
    await expect(page.get_by_role("button", name="Send")).to_be_enabled()


async def endless_reply(http, worker):
    worker.script = "So far, and never the rest."
    worker.hang_after = 3
    await http.post("/v1/completions", json={"prompt": "Go on and on", "max_tokens": 99})


def contrast(*colours):
    """WCAG 2's ratio for two colours as CSS computes them."""

    def luminance(colour):
        channels = [int(value) / 255 for value in re.findall(r"\d+", colour)]
        linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in channels]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2]

    darker, lighter = sorted(map(luminance, colours))
    return (lighter + 0.05) / (darker + 0.05)


async def keep_asking(mesh, prompt):
    while True:
        await asyncio.to_thread(mesh.complete, prompt, 16, ignore_eos=True)


async def test_a_real_mesh_is_shown_chatted_with_and_loses_a_worker(page, tmp_path):
    case = draw_case(seed=7, pairs=80)
    requested = set()
    page.on("request", lambda request: requested.add(request.url))
    with serve(RECALL, "--speculative-algorithm", "EAGLE") as mesh:
        await page.goto(mesh.url)
        await expect(page.locator("#state")).to_have_text("Serving")
        [prefill] = wait_for(lambda: mesh.workers("prefill"))
        [decode] = wait_for(lambda: mesh.workers("decode"))
        await expect(page.locator("#mesh h4")).to_have_text([decode["id"], prefill["id"]])

        await page.get_by_label("Think").check()
        await page.get_by_label("Tools", exact=True).check()
        await page.get_by_label("Tools as JSON").fill(json.dumps(case.tools))
        await say(page, case.content)
        await expect(page.locator(".reasoning")).to_have_text(case.reasoning)
        await expect(page.locator(".call")).to_have_text(f"report{json.dumps(case.arguments)}")

        await expect(page.locator("#flows .pages")).to_have_count(1)
        [decode] = wait_for(lambda: mesh.workers("decode"))
        acceptance = 1 + decode["accepted_tokens"] / decode["verify_steps"]
        await expect(figure(page, "Acceptance")).to_have_text(f"{acceptance:.2f}")
        async with running(keep_asking(mesh, case.content)):
            for title in ("Output", "Prompts", "First token", "Between tokens", "Cache hits"):
                await expect(figure(page, title)).to_have_text(NOT_ZERO)
            await page.screenshot(path=tmp_path / "page.png")

        os.kill(prefill["pid"], signal.SIGKILL)
        await expect(page.get_by_text(prefill["id"])).to_have_count(0)
        await expect(page.get_by_text(decode["id"])).to_have_count(1)
        await expect(page.locator("#prefill")).to_contain_text("Every prefill worker is down")
    await expect(page.locator("#state")).to_have_text(NO_ANSWER)
    assert all(url.startswith(mesh.url) for url in requested)


async def test_it_asks_for_the_key_then_streams_and_shows_markup_as_text(page, start_worker):
    worker = await start_worker(MARKUP)
    async with gateway(worker, api_key="sesame") as http:
        assert (await page.goto(str(http.base_url))).status == 401
        await sign_in(page, "wrong")
        await expect(page.get_by_text("That key was refused.")).to_be_visible()
        await expect(page.locator("#mesh h4")).to_have_count(0)
        await sign_in(page, "sesame")
        await expect(page.locator("#mesh h4")).to_have_text(MARKUP)

        worker.script = "So far, and never the rest."
        worker.hang_after = 6
        await say(page, "Go on")
        await expect(page.locator(".content")).to_have_text(re.compile("^So far"))
        await page.get_by_role("button", name="Stop").click()
        await eventually(lambda: not worker.running)

        worker.script = f"{MARKUP}</think>{MARKUP}{dsml(MARKUP, name='get_weather', key='city')}"
        worker.hang_after = None
        await page.get_by_label("Think").check()
        await page.get_by_label("Tools", exact=True).check()
        await say(page, MARKUP)
        for part in (".user", ".reasoning", ".content", ".call"):
            await expect(page.locator(part).last).to_contain_text(MARKUP)
        await expect(page.locator("main img, .content b")).to_have_count(0)
        assert "So far" in worker.prompt


async def test_only_refused_peers_that_are_in_the_mesh_are_shown(page, start_worker, worker):
    prefill = await start_worker("p", role="prefill")
    worker.status.refused_peers.update({"p": "no route to it", "departed": "it hung up"})
    async with gateway(worker, prefill) as http:
        await page.goto(str(http.base_url))
        await expect(page.locator("#decode .error")).to_have_text(
            "Takes no pages from p: no route to it"
        )
        await expect(page.locator("#flows .refused")).to_have_count(1)


async def test_the_state_is_what_health_says(page, worker):
    drain = Drain(60)
    state = page.locator("#state")
    async with gateway(worker, await_workers=2) as http:
        await page.goto(url_of(http))
        await expect(state).to_have_text("1 of 2 workers have started.")
    async with gateway(worker, drain=drain) as http, running(endless_reply(http, worker)):
        await page.goto(url_of(http))
        await expect(state).to_have_class("serving")
        await eventually(lambda: worker.running)
        drain.begin()
        await expect(state).to_have_text((await http.get("/health")).json()["error"]["message"])
        await expect(state).to_contain_text("draining")
        await expect(state).not_to_have_class("serving")


async def test_a_dead_prefill_worker_is_told_from_none(page, worker, start_worker):
    column = page.locator("#prefill")
    async with gateway(worker) as http:
        await page.goto(url_of(http))
        await expect(column).to_contain_text("None has joined")
        worker.status.kv_sources["from before this gateway"] = 1
        await expect(column).to_contain_text("Every prefill worker is down")
    worker.status.kv_sources.clear()
    prefill = await start_worker("prefill-0", role="prefill")
    async with gateway(worker, prefill) as http:
        await prefill.stop()  # before the page is opened, and before any hand-off
        await page.goto(url_of(http))
        await expect(column).to_contain_text("Every prefill worker is down")
        await expect(page.locator("#state")).to_have_text("Serving")


async def test_figures_count_a_reply_while_it_is_under_way(page, start_worker):
    first = await start_worker("a")
    second = await start_worker("b")
    first.fail_after = 1
    second.status.running = 9
    async with gateway(first, second) as http:
        await page.goto(url_of(http))
        await expect(figure(page, "Cache hits")).to_have_text("–")
        async with running(endless_reply(http, second)):
            await expect(figure(page, "Prompts")).to_have_text(NOT_ZERO)
            await expect(figure(page, "Cache hits")).to_have_text(NOT_ZERO)
            await expect(page.locator("#gateway")).to_contain_text("In flight1Failovers1")


async def test_figures_start_afresh_for_other_weights_or_another_name(page, worker):
    hits = figure(page, "Cache hits")
    port = free_port()
    async with gateway(worker, port=port) as http:
        await page.goto(url_of(http))
        await answered(page, "Hello")
        await expect(hits).to_have_text(NOT_ZERO)
        worker.status.checkpoint = "retrained"
        await expect(hits).to_have_text("–")
        await answered(page, "Again")
        await expect(hits).to_have_text(NOT_ZERO)
    async with gateway(worker_addresses=worker.status.address, port=port, served_model_name="new"):
        await expect(page.locator("#model")).to_have_text("new")
        assert await hits.text_content() == "–"


async def test_a_double_click_sends_once_and_an_unanswered_turn_is_not_repeated(page, http, worker):
    await page.goto(url_of(http))
    worker.hang_after = 0
    await page.get_by_label("Message").fill("Unanswered")
    await page.get_by_role("button", name="Send").dblclick(delay=50)
    await eventually(lambda: worker.running)
    await expect(page.locator(".user")).to_have_text(["Unanswered"])
    await expect(page.locator(".assistant .note")).to_have_count(0)

    await page.get_by_role("button", name="Stop").click()
    await expect(last_reply(page)).to_contain_text("Stopped.")
    await expect(page.get_by_label("Message")).to_have_value("Unanswered")
    worker.hang_after = None
    await answered(page, "Next")
    assert len(worker.requests) == 2 and "Unanswered" not in worker.prompt


async def test_a_reload_keeps_the_chat_until_it_is_cleared(page, http, worker):
    await page.goto(url_of(http))
    worker.script = f"Hmm.</think>Looking.{dsml('Oslo', name='get_weather', key='city')}"
    await page.get_by_label("Think").check()
    await page.get_by_label("Tools", exact=True).check()
    await answered(page, "Weather?")
    finished = await last_reply(page).inner_html()
    worker.script = "</think>So far, and never the rest."
    worker.hang_after = 7
    await say(page, "Go on")
    await expect(last_reply(page)).to_contain_text("So far")

    await page.reload()
    await expect(page.locator(".user")).to_have_text(["Weather?", "Go on"])
    assert await page.locator(".assistant").first.inner_html() == finished
    await expect(last_reply(page)).to_contain_text(re.compile("So far.*Stopped"))
    await expect(page.get_by_label("Tools as JSON")).to_be_visible()
    worker.hang_after = None
    await answered(page, "More")
    assert all(text in worker.prompt for text in ("Weather?", "Oslo", "So far"))

    await page.get_by_role("button", name="Clear").click()
    await page.reload()
    await expect(page.locator("#state")).to_have_text("Serving")
    await expect(page.locator(".turn")).to_have_count(0)


async def test_a_reply_says_how_it_fell_short(page, worker):
    notes = last_reply(page).locator(".warning, .error")
    worker.status.context_length = 200
    async with gateway(worker) as http:
        await page.goto(url_of(http))
        await answered(page, "A whole reply")
        await expect(notes).to_have_count(0)

        worker.script = dsml("a.txt")
        await answered(page, "A call without tools")
        await expect(notes).to_contain_text("Turn Tools on")

        worker.script = "On and on. " * 200
        worker.tokens_per_delta = 50
        await answered(page, "A long reply")
        await expect(notes).to_have_text("Cut short: the context is full.")

        await page.get_by_role("button", name="Clear").click()
        worker.tokens_per_delta = 1
        worker.hang_after = 3
        await say(page, "A broken reply")
        await expect(last_reply(page)).to_contain_text("On")
    await expect(notes).to_have_text("The connection to the gateway broke.")
    await answered(page, "No reply")
    await expect(notes).to_have_text(NO_ANSWER)
    await expect(page.get_by_label("Message")).to_have_value("No reply")


async def test_on_a_phone_the_header_stays_whole_when_the_gateway_is_down(page, worker):
    await page.set_viewport_size(PHONE)
    async with gateway(worker_addresses=worker.status.address, served_model_name=LONG_NAME) as http:
        await page.goto(url_of(http))
        await expect(page.locator("#state")).to_contain_text("No decode worker")
        assert await page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    await expect(page.locator("#state")).to_have_text(NO_ANSWER)
    line_height = 21
    for part in ("#model", "#state"):
        assert (await page.locator(part).bounding_box())["height"] <= line_height
    assert await page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]


async def test_all_text_has_the_contrast_that_wcag_asks_for(page, http, worker):
    await page.goto(url_of(http))
    worker.script = f"Hmm.</think>{dsml('Oslo', name='get_weather', key='city')}"
    await page.get_by_label("Think").check()
    await answered(page, "A warning")
    await page.get_by_label("Tools", exact=True).check()
    await answered(page, "A call")
    await page.get_by_label("Tools as JSON").fill("[")
    await answered(page, "An error")
    for scheme in ("light", "dark"):
        await page.emulate_media(color_scheme=scheme)
        ratios = {text: contrast(*colours) for text, *colours in await page.evaluate(COLOURS)}
        assert {"Serving", "get_weather", "Send"} <= ratios.keys()
        assert {text: ratio for text, ratio in ratios.items() if ratio < 4.5} == {}


async def test_under_a_prefix_it_keeps_to_its_own_deployment(page, start_worker):
    ours = await start_worker("ours")
    theirs = await start_worker("theirs")
    async with AsyncExitStack() as stack:
        other = await stack.enter_async_context(gateway(theirs, api_key="another"))
        ending = await stack.enter_async_context(AsyncExitStack())
        http = await ending.enter_async_context(gateway(ours, api_key="sesame"))
        url = await stack.enter_async_context(proxy(a=[url_of(http)], b=[url_of(other)]))

        await page.goto(f"{url}/a")
        await sign_in(page, "sesame")
        await answered(page, "Hello")
        await page.goto(f"{url}/b/")
        await expect(page.get_by_label("API key")).to_be_visible()
        await expect(page.get_by_text("That key was refused.")).to_have_count(0)
        await expect(page.locator(".turn")).to_have_count(0)

        await page.goto(f"{url}/a/")
        await expect(page.locator("#mesh h4")).to_have_text("ours")
        await expect(last_reply(page)).to_contain_text("Hi there.")
        ours.hang_after = 1
        await say(page, "Go on")
        await eventually(lambda: ours.running)
        await expect(page.locator(".content").nth(1)).to_contain_text("H")
        await ending.aclose()
        await expect(last_reply(page)).to_contain_text("closed before the reply ended")
        await expect(page.locator("#state")).to_have_text(re.compile(f"^{NO_ANSWER} .* HTTP 502"))


async def test_before_two_gateways_it_adds_their_figures(page, worker):
    async def complete(http, prompt_tokens):
        reply = await http.post("/v1/completions", json={"prompt": [5] * prompt_tokens})
        assert reply.status_code == 200

    async with (
        gateway(worker) as first,
        gateway(worker) as second,
        proxy(both=[url_of(first), url_of(second)]) as url,
    ):
        await complete(first, 1000)  # before the page: this must never pass for a gain
        await page.goto(f"{url}/both/")
        await expect(page.locator("#gateway")).to_contain_text("Gateways2")
        await complete(first, 2)  # each has one cached token
        await complete(second, 8)
        await expect(figure(page, "Cache hits")).to_have_text("20%")
        async with running(endless_reply(first, worker)), running(endless_reply(second, worker)):
            await expect(page.locator("#gateway")).to_contain_text("In flight2")


async def test_each_tier_shows_its_size_and_its_hits(page, worker):
    worker.status.tier_capacity_bytes.update(device=10**9, host=4 * 10**9)
    worker.status.tier_used_bytes.update(device=0, host=2 * 10**9)
    worker.status.tier_hit_tokens.update(device=0, host=512)
    async with gateway(worker) as http:
        await page.goto(url_of(http))
        card = page.locator("#worker-decode-0")
        await expect(card).to_contain_text(re.compile(r"Host tier2.* of 4.*; 512 tokens hit"))
        await expect(card).not_to_contain_text("Disk tier")
