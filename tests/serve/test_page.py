"""The real page in headless Chromium, with the published Mimi and a recording as the microphone."""

import contextlib
import os
import re
import shutil

import numpy as np
import pytest
import soundfile
from playwright.sync_api import expect, sync_playwright

import unitjax
from tests.support import read_jsonl, start, write_calls
from tests.tones import DIALOGUE, SMALL

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not os.environ.get("UNITJAX_TEST_HUB"), reason="UNITJAX_TEST_HUB allows fetching models"),
]

NAME = "<b>calls"
expect.set_options(timeout=120_000)


@contextlib.contextmanager
def chromium(microphone, allowed):
    flags = ["--use-fake-device-for-media-stream", f"--use-file-for-fake-audio-capture={microphone}", "--disable-quic"]
    flags += ["--use-fake-ui-for-media-stream" if allowed else "--use-fake-ui-for-media-stream=deny"]
    assert shutil.which("chromium"), "This test needs chromium on the PATH."
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags) as browser,
    ):
        yield browser.new_page()


@pytest.fixture
def address(tmp_path):
    calls = write_calls(tmp_path / "calls", count=2, seconds=4)
    unitjax.encode_corpus(unitjax.load_encoder("kyutai/mimi"), calls, tmp_path / "units", valid_share=0)
    data = {"data.path": tmp_path / "units", "data.valid_subset": None}
    unitjax.fit(unitjax.load_config("voice", SMALL | data | {"model.codec": "kyutai/mimi"}), tmp_path / "voice")
    unitjax.fit(unitjax.load_config("dgslm", DIALOGUE | data), tmp_path / NAME)
    with start("talk", f"--checkpoint={tmp_path / NAME}", f"--vocoder={tmp_path / 'voice'}", "--port=0") as server:
        try:
            printed = re.search(r"http://127\.0\.0\.1:\d+/", server.stdout.readline())
            assert printed, server.stderr.read()
            yield printed[0]
        finally:
            server.kill()


def test_a_conversation_is_heard_and_saved_and_a_refused_microphone_is_explained(address, tmp_path):
    time = np.arange(4 * 48_000) / 48_000
    microphone = tmp_path / "microphone.wav"
    soundfile.write(microphone, 0.4 * np.sin(2 * np.pi * 300 * time * (1 + time / 8)) * (time % 1 < 0.5), 48_000)
    with chromium(microphone, allowed=False) as page:
        page.goto(address)
        page.click("#start")
        expect(page.locator("#status")).to_contain_text("The microphone was refused. Allow it")

    with chromium(microphone, allowed=True) as page:
        errors, downloads, sounds = [], [], []
        page.on("pageerror", lambda error: errors.append(error))
        page.on("download", lambda download: downloads.append(download))
        page.on(
            "websocket",
            lambda socket: socket.on("framereceived", lambda x: sounds.append(len(x) * isinstance(x, bytes))),
        )
        page.goto(address)
        page.click("#start")
        expect(page.locator("#delay")).to_have_text(re.compile(r"\d+ ms"))  # which shows once sound is played
        expect(page.locator("#next")).to_have_text(re.compile(r"(You|Model), \d+%"))
        expect(page.locator("#name")).to_have_text(NAME)
        page.fill("#temperature", "0.8")
        while sum(sounds) < 3 * 24_000 * 4:
            expect(page.locator("#stop")).to_be_enabled(timeout=100)
            page.wait_for_timeout(200)
        page.click("#mute")
        expect(page.locator("#mute")).to_have_text("Unmute")
        page.click("#stop")
        with page.expect_download(lambda _: len(downloads) == 2):
            page.click("#save")
        saved = {each.suggested_filename.partition(".")[2]: each.path() for each in downloads}
        (samples, rate), (record,) = soundfile.read(saved["wav"]), read_jsonl(saved["jsonl"])
        page.click("#start")
        expect(page.locator("#mute")).to_be_enabled()
    assert not errors and rate == 24_000 and (np.abs(samples).max(0) > 1e-3).all()
    assert len(record["unitA"].split()) == len(record["unitB"].split()) == len(samples) // 1920 + 2
