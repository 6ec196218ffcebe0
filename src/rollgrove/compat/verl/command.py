"""One call of verl's trainer: translate it, and train, plan or print."""

import argparse
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rollgrove.compat.verl.keys import look_up, usual_name
from rollgrove.compat.verl.machine import is_node_address
from rollgrove.compat.verl.rewards import BY_DATA_SOURCE, check_data_sources
from rollgrove.compat.verl.translate import Translation, translate
from rollgrove.config import Config, load_config
from rollgrove.config.keys import FIELDS
from rollgrove.config.yaml_text import dump_yaml
from rollgrove.errors import InputError
from rollgrove.rewards.loading import import_also_from
from rollgrove.utils.command_line import exit_status, import_trainer, output_to_stderr
from rollgrove.utils.text import print_text


@dataclass(frozen=True)
class Options:
    action: Literal["train", "plan", "json", "config"]
    sets: list[str]


def read_options(arguments: Sequence[str], program: str, first: str = "") -> tuple[Options, list[str]]:
    """Ours, and the arguments that are left for verl."""
    parser = argparse.ArgumentParser(
        program,
        f"%(prog)s {first}[KEY=VALUE ...] [--set KEY=VALUE ...] [--plan [--json] | --print-config]",
        "Train as verl would. KEY=VALUE is an override for verl, which is applied after a script's own. What "
        "follows -- is for the script.",
        allow_abbrev=False,
    )
    parser.add_argument("--set", action="append", metavar="KEY=VALUE", help="One of rollgrove's keys, applied last.")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--plan", action="store_true", help="Check everything and say what would happen.")
    instead.add_argument("--print-config", action="store_true", help="Print the config for `rollgrove train`.")
    parser.add_argument("--json", action="store_true", help="With --plan, print JSON alone.")
    given, rest = parser.parse_known_args(arguments)
    if given.json and not given.plan:
        parser.error("--json goes with --plan")
    sets = given.set or []
    if sets:  # as in `--set a=1 b=2`
        sets += (ours := [each for each in rest if _is_ours(each.partition("=")[0])])
        rest = [each for each in rest if each not in ours]
    if given.plan:
        return Options("json" if given.json else "plan", sets), rest
    return Options("config" if given.print_config else "train", sets), rest


def serve(arguments: Sequence[str], options: Options, module: str | None = None) -> str | None:
    """Returns the text to print, unless it trains."""
    if not is_node_address(os.environ.get("RAY_ADDRESS", "")):
        os.environ.pop("RAY_ADDRESS", None)
    import_also_from(Path.cwd())  # a reward file can import from here, as under `python -m`
    translation = translate(arguments, module, [each.partition("=")[0] for each in options.sets])
    diagnostics, config = translation.diagnostics, _config(translation, options)
    if options.action == "config":
        for notice in diagnostics.notices:
            print_text(f"notice: {notice}", error=True)
        return dump_yaml(config.for_saving()).rstrip()
    for entry in (entry for entry in config.reward.functions if entry.function == BY_DATA_SOURCE):
        column = str(entry.arguments["data_source"]).removeprefix("row.")
        check_data_sources([*config.data.train, *(config.data.eval or ())], column)

    import_trainer()
    from rollgrove.api.training import train_with_objects
    from rollgrove.preflight.describe import plan_text
    from rollgrove.preflight.user_objects import UserObjects

    with diagnostics.in_their_words():
        if options.action == "train":
            train_with_objects(config, UserObjects(notices=diagnostics.notices))
            return None
        with output_to_stderr():
            return plan_text(config, UserObjects(notices=diagnostics.notices), options.action == "json")


def main(arguments: Sequence[str]) -> None:
    options, rest = read_options(arguments, "python -m rollgrove.compat.verl")
    with exit_status():
        if text := serve(rest, options):
            print_text(text)


def _is_ours(key: str) -> bool:
    return key in FIELDS and look_up(usual_name(key)) is None


def _config(translation: Translation, options: Options) -> Config:
    length, diagnostics = translation.length, translation.diagnostics
    limit, notices = length.settle(None)
    config = diagnostics.config(translation.settings | limit, options.sets)
    if any(re.match(r"train(\.steps=|\.epochs=|=.*\b(steps|epochs)\b)", each) for each in options.sets):
        return config
    if length.depends_on_data and (options.action != "config" or all(map(os.path.exists, config.data.train))):
        try:
            with diagnostics.in_their_words(), output_to_stderr():
                limit, notices = length.settle(_count_prompts(config))
        except InputError:
            if options.action != "config":
                raise
    diagnostics.notices[:0] = notices
    return diagnostics.config(translation.settings | limit, options.sets)


def _count_prompts(config: Config) -> int:
    from rollgrove.preflight.inputs import load_inputs
    from rollgrove.preflight.user_objects import UserObjects

    here = {"train.workers": 1, "rollout.workers": 0, "rollout.engine": "builtin", "cluster.address": None}
    return len(
        load_inputs(load_config(config, here | {"data.eval": None}), UserObjects(), training=True).train_dataset or ()
    )
