"""Drives the page in headless Chromium, with a fake microphone. Screenshots go to `tmp_path`."""

import shutil
from contextlib import contextmanager

import pytest
from helpers.server import run_test_server
from helpers.support import ROOT, SAMPLE, make_random_events
from playwright.sync_api import expect, sync_playwright

from rubato_sdk.audio.reading import read_audio
from rubato_sdk.audio.writing import write_audio
from rubato_sdk.tts import Voice

pytestmark = pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
API_KEY = "test-key"
VOICE_NAME = "<b>anna"
COUNT_BLUE_PIXELS = """canvas => {
    const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
    return data.filter((blue, index) => index % 4 === 2 && blue > data[index - 2] + 40).length;
}"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    microphone_path = tmp_path_factory.mktemp("microphone") / "speech.wav"
    write_audio(microphone_path, *read_audio(SAMPLE))
    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=[
                "--no-proxy-server",
                "--use-fake-device-for-media-stream",
                f"--use-file-for-fake-audio-capture={microphone_path}",
            ],
        )


@pytest.fixture(scope="module")
def server(fake_voice, tmp_path_factory):
    directory = tmp_path_factory.mktemp("voices")
    codec = fake_voice.detokenizer.vocabulary.codec
    make_random_events(codec, 10).save(directory / f"{VOICE_NAME}.rubato")
    with run_test_server(fake_voice, api_key=API_KEY, voices_directory=directory) as server:
        yield server


@contextmanager
def open_page(browser, server, width=1100, height=900, permissions=("microphone",)):
    """Yield the loaded page. It must raise no error, and closing it must free its slots."""
    errors = []
    with browser.new_context(
        viewport={"width": width, "height": height},
        http_credentials={"username": "", "password": API_KEY},
        permissions=permissions,
    ) as context:
        page = context.new_page()
        page.set_default_timeout(120_000)
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(f"http://{server.address}/")
        expect(page.locator("#status")).to_have_text("ready")
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    server.wait_until_idle(120)
    assert errors == []


def click_button(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def wait_until_done(page):
    expect(page.locator("#status")).to_have_text("done")


def read_tokens(page):
    return page.locator("#tokens div").all_inner_texts()


@pytest.mark.slow
def test_page_speaks_a_named_voice(browser, server, fake_voice):
    text = "<i>Hi</i> you."
    with open_page(browser, server) as page:
        page.fill("#text", text)
        page.select_option("#voice", label=VOICE_NAME)
        click_button(page, "Speak")
        wait_until_done(page)
        assert fake_voice.backend.added_segments[-1].text == text
        assert len(read_tokens(page)) == len(text)
        assert page.locator("i, #voice b").count() == 0
        assert page.locator("#timeline").evaluate(COUNT_BLUE_PIXELS) > 500

        page.fill("#text", "REFUSE this.")
        click_button(page, "Speak")
        expect(page.locator("#status.error")).to_contain_text("refuses this text")


@pytest.mark.slow
def test_page_shows_live_events_from_the_microphone_at_phone_width(browser, server, tmp_path):
    with open_page(browser, server, 360, 740) as page:
        click_button(page, "Record")
        page.locator("#tokens div").nth(1).wait_for()
        expect(page.locator("#status")).to_have_text("listening")
        click_button(page, "Finish")
        wait_until_done(page)
        assert page.locator("#timeline").evaluate(COUNT_BLUE_PIXELS) > 1000
        page.screenshot(path=tmp_path / "phone.png", full_page=True)
        tokens = read_tokens(page)
        assert page.inner_text("#events") == f"{len(tokens)} / {len(tokens)}"

        click_button(page, "Play")
        expect(page.locator("#status")).to_have_text("playing")
        assert read_tokens(page) == tokens


@pytest.mark.slow
def test_page_reports_a_denied_microphone(browser, server):
    with open_page(browser, server, permissions=()) as page:
        click_button(page, "Record")
        expect(page.locator("#status")).to_have_class("error")
        expect(page.locator("#record")).to_have_text("Record")


@pytest.mark.slow
def test_page_encodes_an_upload_at_each_setting(browser, server):
    with open_page(browser, server) as page:
        page.set_input_files("#file", ROOT / "README.md")
        expect(page.locator("#status")).to_have_class("error")
        page.set_input_files("#file", SAMPLE)
        expect(page.locator("#token-count")).to_have_text("522 / 522")
        page.fill("#depth", "4")
        expect(page.locator("#token-count")).to_have_text("290 / 290")
        page.fill("#rate", "5")
        expect(page.locator("#events")).to_have_text("29 / 29")
        assert [len(line.split()) for line in read_tokens(page)] == [2 + 4] * 29


@pytest.mark.acceptance
@pytest.mark.skipif(not shutil.which("espeak-ng"), reason="needs espeak-ng")
def test_page_with_the_shipped_voice(browser, tmp_path):
    """`desktop.png` is the screenshot in the docs."""
    with run_test_server(Voice.from_pretrained()) as server:
        with open_page(browser, server) as page:
            click_button(page, "Speak")
            wait_until_done(page)
            assert len(read_tokens(page)) > 20
            page.screenshot(path=tmp_path / "desktop.png", full_page=True)
        with open_page(browser, server, 390, 844) as page:
            click_button(page, "Record")
            page.locator("#tokens div").nth(15).wait_for()
            page.screenshot(path=tmp_path / "phone.png")
