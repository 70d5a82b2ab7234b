"""The HTML report, rendered in Chromium."""

import base64
import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import sync_playwright

from agla_vllm import make_view
from benchmarks.tiny_models import make_test_image

MARKUP = "</dd><script>document.title='x'</script><img src=x> $a^$ {{ 7*7 }} &amp;"


@pytest.fixture(scope="module")
def browser():
    if not (executable := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=["--disable-quic"])


@pytest.fixture
def open_report(browser, working_directory):
    page, request_urls = browser.new_page(), []
    page.on("request", lambda request: request_urls.append(request.url))
    report_url = (working_directory / "out/report.html").as_uri()
    yield lambda: page.goto(report_url) and page
    assert [url for url in request_urls if not url.startswith("data:")] == [report_url]
    page.close()


def decode_pixels(image_element):
    content = base64.b64decode(image_element.get_attribute("src").partition(",")[2])
    return np.asarray(Image.open(io.BytesIO(content)), float)


def answer_correctly_with_agla(prompt, body):
    return "No" if "dog" in prompt and body["vllm_xargs"]["agla"] else "Yes"


def test_report_shows_verdict_chart_and_disagreements_with_server_views(
    api, run_eval, open_report, tiny_siglip
):
    api.metrics_text = f'agla_info{{matcher="{tiny_siglip}",ratio="0.6",view_size=""}} 1\n'
    api.get_response = answer_correctly_with_agla
    run_eval("--examples", "4", arms="agla,sampling,greedy")
    page = open_report()
    assert page.inner_text("#verdict").startswith(
        "In accuracy, agla is better than sampling (by 50"
    )
    assert "agla against greedy\t+50.0\n(+50.0 to +50.0)" in page.inner_text("#differences")
    assert "accuracy\t100.0%\t50.0%\t50.0%" in page.inner_text("#metrics")
    assert "agla against sampling: 8 better, 0 worse (4 shown" in page.inner_text("summary")
    assert page.evaluate("[...document.images].map(i => i.naturalWidth > 0)") == [True] * 9
    image, view = map(decode_pixels, page.locator("article").nth(1).locator("img").all())
    expected = make_view(make_test_image(2), "Is there a dog w2?", tiny_siglip, ratio=0.6)
    assert np.abs(image - make_test_image(2)).mean() < 15 and np.abs(view - expected).mean() < 15
    assert np.abs(view - image).mean() > 50


def test_report_escapes_user_and_model_text(api, run_eval, open_report):
    shutil.copy("images/0.png", "images/<b>.png")
    row = {"image": "<b>.png", "text": f"dog {MARKUP}", "label": "no"}
    Path("pope.jsonl").write_text(json.dumps(row))
    api.model = MARKUP
    api.get_response = lambda *request: f"{answer_correctly_with_agla(*request)}. {MARKUP}"
    run_eval("--examples", "1", arms=f"query={MARKUP},greedy")
    page = open_report()
    assert page.title() == f"POPE on {MARKUP}"
    assert page.locator("dd").all_inner_texts() == [f"Yes. {MARKUP}", f"No. {MARKUP}"]
    assert page.locator("script, img[src=x]").count() == 0
    assert page.inner_text("figcaption") == "<b>.png"
    assert "set --matcher" in page.inner_text("#view-error")
