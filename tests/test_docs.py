"""The docs against the code. `python tests/test_docs.py` rewrites the table of settings."""

import json
import re
from pathlib import Path

from rollgrove.config.keys import FIELDS, KEYS

ROOT = Path(__file__).parent.parent
CONFIG_PAGE = ROOT / "docs/config.md"
HEADING = "## Settings\n\n| Key | Default | Meaning |\n|---|---|---|\n"


def settings_table():
    def default(field):
        return "required" if field.is_required() else f"`{json.dumps(field.get_default(call_default_factory=True))}`"

    return "".join(
        f"| `{key}` | {default(FIELDS[key])} | {' '.join(FIELDS[key].description.split())} |\n" for key in KEYS
    )


def test_the_table_of_settings_is_current():
    assert CONFIG_PAGE.read_text().partition(HEADING)[2] == settings_table()


def test_links_lead_somewhere():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            text = (page.parent / target if target else page).read_text()
            anchors = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in re.findall(r"(?m)^#+ (.*)", text)]
            assert not anchor or anchor in anchors, f"{page.name} links to {target}#{anchor}"


def test_the_readmes_example_runs(project, model_folder):
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    scope = {"__name__": "__main__"}
    exec(example.replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(model_folder)), scope)
    assert (scope["run"].model_path / "model.safetensors").exists()


if __name__ == "__main__":
    CONFIG_PAGE.write_text(CONFIG_PAGE.read_text().partition(HEADING)[0] + HEADING + settings_table())
