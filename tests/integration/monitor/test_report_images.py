"""Images in the report, in `rollgrove try` and on the console."""

import json
import re
import shutil

from support import browsers
from support.image_runs import image_settings
from support.vision_models import save_tiny_vlm

import rollgrove
from rollgrove.monitor.report import page as report_page
from rollgrove.monitor.report.page import write_report

# The browser opens no such file, since the page holds a name only as text.
NAME = "<img src=x>.png"


def thumbnails_in(path):
    return json.loads(re.search(r'id="content">(.*?)</script>', path.read_text())[1])["thumbnails"]


def test_the_report_has_thumbnails_when_the_data_is_gone(project, capsys, monkeypatch):
    settings = image_settings(project, save_tiny_vlm(project.path / "vlm"))
    (project.path / "0.png").rename(NAME)
    project.write_rows(
        "pictures.jsonl", [{"prompt": "Count.", "images": names} for names in ([NAME], ["1.png", "2.png"])]
    )
    run = project.train(*settings, "train={steps: 1, prompts_per_step: 2}")
    assert "[image '1.png' (16×32) and 1 more]" in "".join(capsys.readouterr())
    for picture in project.path.glob("*.png"):
        picture.unlink()
    moved = shutil.move(run.path, project.path / "moved")
    report = project.path / "report.html"
    write_report([moved], report)

    with browsers.chromium() as page:
        page.open(report)
        assert page.each(".groups .icon", "node.naturalWidth") == [24, 16]
        page.click(".groups button", 0)
        assert page.texts(".group figcaption") == [f"{NAME}, 24×16"]
        page.click(".groups button", 1)
        page.wait_for_drawing()
        assert page.each(".group .images img", "[node.naturalWidth, node.naturalHeight]") == [[16, 32], [20, 20]]
        assert not page.problems

    first, second, third = moved.glob("thumbnails/*")
    first.write_text("<svg/>")
    second.unlink()
    second.symlink_to(third)
    write_report([moved], report)
    assert list(thumbnails_in(report)) == [third.stem]
    monkeypatch.setattr(report_page, "_THUMBNAILS_FRACTION", 1e-6)
    write_report([moved], report)
    assert not thumbnails_in(report)


def test_try_names_the_images_and_shortens_their_tokens(project, capsys):
    settings = image_settings(project, save_tiny_vlm(project.path / "vlm"))
    project.write_rows("pictures.jsonl", [{"prompt": "Count.", "images": ["1.png"]}])
    rollgrove.try_config("config.yaml", [*settings, "model.processor_kwargs={do_image_splitting: false}"], prompts=1)
    output = capsys.readouterr().out
    assert "image '1.png' (16×32), as 4 tokens" in output and "<global-img><image><fake_token_around_image>" in output
