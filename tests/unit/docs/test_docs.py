"""Checks that the docs match the code. `python tests/unit/docs/test_docs.py` rewrites the generated tables."""

import json
import re
from pathlib import Path

import pytest

from rollgrove.compat.trl import table as trl
from rollgrove.compat.verl.keys import TABLE as VERL
from rollgrove.config.keys import FIELDS, KEYS

ROOT = Path(__file__).parents[3]


def table(header, rows):
    return "\n" + "".join(f"| {' | '.join(row)} |\n" for row in (header, ["---"] * len(header), *rows))


def code(names):
    return ", ".join(f"`{name}`" for name in (names.split() if isinstance(names, str) else names))


def settings():
    def default(field):
        return "required" if field.is_required() else f"`{json.dumps(field.get_default(call_default_factory=True))}`"

    rows = ((f"`{key}`", default(FIELDS[key]), " ".join(FIELDS[key].description.split())) for key in KEYS)
    return table(("Key", "Default", "Meaning"), rows)


def verl_keys():
    translated = ((code(key), code([json.dumps(default)]), text) for key, (default, text) in VERL["translated"].items())
    unsupported = (
        (code(key), code(map(json.dumps, values)), why)
        for why, keys in VERL["unsupported"].items()
        for key, values in keys.items()
    )
    return "".join(
        [
            "\n`arr.` stands for `actor_rollout_ref.`. Braces expand as in a shell, and `.*` covers a subtree.\n",
            "\n### Translated\n\nThe key and its default are verl's. The last column has the rollgrove key that it "
            "sets, or the rule for its value.\n",
            table(("Key", "Default", "Becomes"), translated),
            "\n### Aliases\n" + table(("Key", "Aliases"), (map(code, pair) for pair in VERL["aliases"].items())),
            "\n### Refused\n\nThese keys may be `null` or have an accepted value. Any other value is an error.\n",
            table(("Key", "Accepted values", "Why other values are refused"), unsupported),
            "\n### Ignored: no effect on training\n\nIf a script sets one of these keys, a notice before the run "
            "names it.\n",
            table(("Reason", "Keys"), ((why, code(keys)) for why, keys in VERL["ignored"].items())),
            "\n### Ignored: speed, memory and devices\n\nrollgrove chooses these settings itself. If a script sets "
            "one, a notice before the run names it.\n\nIn verl, `balance_batch` and `partial_rollout` also affect "
            "training. See [Differences](#differences).\n\n" + "".join(f"- `{keys}`\n" for keys in VERL["placement"]),
        ]
    )


def trl_arguments():
    refused = ((code(names), why) for names, why in trl.UNSUPPORTED.items())
    return "".join(
        [
            "\n### Translated\n" + table(("Argument", "Becomes"), ((code(k), v) for k, v in trl.TRANSLATED.items())),
            "\n### Refused\n\nThese arguments, and any that are not on this page, must be at their defaults.\n",
            table(("Argument", "Because"), refused),
            "\n### Ignored: TRL's logging\n\nSetting one of these arguments gives a warning.\n",
            f"\n{code(trl.LOGGING)}.\n",
            "\n### Ignored: speed, memory and devices\n\nrollgrove chooses these settings itself. If a script sets "
            "one, a notice before the run names it, and the run goes on. For example, `deepspeed` does not start "
            "DeepSpeed, and the server at `vllm_server_base_url` is not used. Use rollgrove's keys for "
            "[several GPUs](scaling.md) or [your own vLLM servers](vllm.md#your-own-servers).\n",
            f"\n{code(trl.PLACEMENT)}.\n",
            "\n### Ignored: no effect on training\n\nThese arguments have no effect in rollgrove, for example because "
            "they belong to a refused feature. If a script sets one, a notice before the run names it.\n",
            f"\n{code(trl.IGNORED)}.\n",
        ]
    )


# For each page: a heading, and the function that generates everything after it.
GENERATED = {
    "config.md": ("\n## Settings\n", settings),
    "verl.md": ("\n## Keys\n", verl_keys),
    "trl.md": ("\n## Arguments\n", trl_arguments),
}


@pytest.mark.parametrize("page", GENERATED)
def test_generated_tables_are_current(page):
    heading, generate = GENERATED[page]
    assert (ROOT / "docs" / page).read_text().partition(heading)[2] == generate()


def test_the_readme_lists_every_page():
    assert set(re.findall(r"\(docs/([\w-]+\.md)", (ROOT / "README.md").read_text())) == {
        p.name for p in ROOT.glob("docs/*.md")
    }


def test_the_walk_through_the_code_names_what_exists():
    named = re.findall(r"`([\w/]+(?:\.py|/))`(?: \(`(\w+)`\))?", (ROOT / "docs/architecture.md").read_text())
    for file, name in named:
        path = ROOT / file if file.startswith("tests/") else ROOT / "src/rollgrove" / file
        assert path.exists() and (not name or re.search(rf"(def|class) {name}\b", path.read_text())), (file, name)
    assert len(named) > 20


def test_links_lead_somewhere():
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            text = (page.parent / target if target else page).read_text(errors="replace")
            anchors = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in re.findall(r"(?m)^#+ (.*)", text)]
            assert not anchor or anchor in anchors, f"{page.name} links to {target}#{anchor}"


if __name__ == "__main__":
    for page, (heading, generate) in GENERATED.items():
        path = ROOT / "docs" / page
        path.write_text(path.read_text().partition(heading)[0] + heading + generate())
