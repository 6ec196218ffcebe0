"""Handling one call of verl's trainer: translate its arguments, and then train, or print the plan or the config.

The "plan" is what `--plan` prints: a description of the run, made without training.
"""

import argparse
import contextlib
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rollgrove.compat.verl.keys import canonical_key, look_up
from rollgrove.compat.verl.placement import is_node_address
from rollgrove.compat.verl.rewards import BY_DATA_SOURCE, check_data_sources
from rollgrove.compat.verl.scorers import CODE_SOURCES
from rollgrove.compat.verl.translate import Translation, translate
from rollgrove.config import Config, load_config
from rollgrove.config.keys import FIELDS
from rollgrove.config.yaml_text import dump_yaml
from rollgrove.errors import InputError
from rollgrove.rewards.loading import add_to_import_path
from rollgrove.sandbox import require_sandbox
from rollgrove.utils.command_line import exit_on_error, import_api, output_to_stderr
from rollgrove.utils.logs import log_to_stderr
from rollgrove.utils.text import print_text

# This matches train.steps=..., train.epochs=..., and train={...} with one of the two inside.
_RUN_LENGTH_OVERRIDE = re.compile(r"train(\.steps=|\.epochs=|=.*\b(steps|epochs)\b)")


@dataclass(frozen=True)
class Options:
    """The command-line options that are rollgrove's and not verl's."""

    action: Literal["train", "plan", "json", "config"]
    """The work to do: train, print the plan as text or as JSON, or print the translated config."""
    rollgrove_overrides: list[str]
    """The KEY=VALUE arguments of `--set`, which are applied after the translation."""
    verbose: bool = False

    def show_log(self) -> contextlib.AbstractContextManager[None]:
        """Return a context that shows the log on standard error, if `--verbose` was given."""
        return log_to_stderr() if self.verbose else contextlib.nullcontext()


def parse_options(arguments: Sequence[str], program: str, usage_prefix: str = "") -> tuple[Options, list[str]]:
    """Return rollgrove's options, and the remaining arguments, which are for verl or the script."""
    parser = argparse.ArgumentParser(
        prog=program,
        usage=f"%(prog)s {usage_prefix}[KEY=VALUE ...] [--set KEY=VALUE ...] [--plan [--json] | --print-config]",
        description="Train as verl would. KEY=VALUE is an override for verl, which is applied after the script's own. "
        "Arguments after -- are passed to the script.",
        allow_abbrev=False,
    )
    parser.add_argument("--set", action="append", metavar="KEY=VALUE", help="Set a rollgrove key. It is applied last.")
    dry_runs = parser.add_mutually_exclusive_group()
    dry_runs.add_argument("--plan", action="store_true", help="Check everything and print what would happen.")
    dry_runs.add_argument("--print-config", action="store_true", help="Print the config for `rollgrove train`.")
    parser.add_argument("--json", action="store_true", help="With --plan, print only JSON.")
    parser.add_argument("--verbose", "-v", action="store_true", help="Show the log on standard error.")
    parsed, remaining = parser.parse_known_args(arguments)
    if parsed.json and not parsed.plan:
        parser.error("--json needs --plan")

    overrides = parsed.set or []
    if overrides:  # in `--set a=1 b=2`, argparse gives only a=1 to the flag
        overrides += [argument for argument in remaining if _sets_rollgrove_key(argument)]
        remaining = [argument for argument in remaining if not _sets_rollgrove_key(argument)]

    if parsed.plan:
        return Options("json" if parsed.json else "plan", overrides, parsed.verbose), remaining
    return Options("config" if parsed.print_config else "train", overrides, parsed.verbose), remaining


def run_trainer(arguments: Sequence[str], options: Options, module: str | None = None) -> str | None:
    """Do what `options.action` asks for. Return the plan or the config to print, or None after training.

    `arguments` are those of verl's trainer, and `module` is the entry module that the script runs, if it is known.
    """
    if not is_node_address(os.environ.get("RAY_ADDRESS", "")):
        os.environ.pop("RAY_ADDRESS", None)
    add_to_import_path(Path.cwd())  # a reward file may import from the working directory, as under `python -m`

    overridden_keys = [override.partition("=")[0] for override in options.rollgrove_overrides]
    translation = translate(arguments, module, overridden_keys)
    diagnostics = translation.diagnostics
    config = _build_config(translation, options)
    if options.action == "config":
        for notice in diagnostics.notices:
            print_text(f"notice: {notice}", error=True)
        return dump_yaml(config.for_saving()).rstrip()

    _check_scorers(config)

    # These imports load torch, which is slow, so they come after everything that does not need it.
    import_api()
    from rollgrove.api.planning import plan_with_objects
    from rollgrove.api.training import train_with_objects
    from rollgrove.preflight.user_objects import UserObjects

    user_objects = UserObjects(notices=diagnostics.notices)
    with diagnostics.explain_translated_keys():
        if options.action == "train":
            train_with_objects(config, user_objects)
            return None
        with output_to_stderr():
            planned = plan_with_objects(config, user_objects, None)
    return json.dumps(planned.as_json(), indent=2) if options.action == "json" else str(planned)


def main(arguments: Sequence[str]) -> None:
    """Run `python -m rollgrove.compat.verl`, which takes verl's arguments without a script."""
    options, verl_arguments = parse_options(arguments, "python -m rollgrove.compat.verl")
    with exit_on_error(), options.show_log():
        text = run_trainer(verl_arguments, options)
        if text:
            print_text(text)


def _sets_rollgrove_key(argument: str) -> bool:
    """Return whether a KEY=VALUE argument has a key that rollgrove knows and verl does not."""
    key = argument.partition("=")[0]
    return key in FIELDS and look_up(canonical_key(key)) is None


def _check_scorers(config: Config) -> None:
    """Check that each data source has a scorer, and that those for code have a sandbox."""
    for entry in config.reward.functions:
        if entry.function != BY_DATA_SOURCE:
            continue
        column = str(entry.arguments["data_source"]).removeprefix("row.")
        sources = check_data_sources([*config.data.train, *(config.data.eval or ())], column)
        code_sources = sorted(sources.intersection(CODE_SOURCES))
        if code_sources:
            require_sandbox(f"the scorer for {code_sources[0]}", config.sandbox)


def _build_config(translation: Translation, options: Options) -> Config:
    """Return the final config. If the run's length depends on the data, load the data to count its prompts."""
    run_length = translation.run_length
    diagnostics = translation.diagnostics
    length_settings, notices = run_length.resolve(num_prompts=None)
    config = diagnostics.build_config(translation.settings | length_settings, options.rollgrove_overrides)
    if any(_RUN_LENGTH_OVERRIDE.match(override) for override in options.rollgrove_overrides):
        return config

    data_is_required = options.action != "config"  # --print-config also works without the data and the model
    if run_length.depends_on_data and (data_is_required or all(map(os.path.exists, config.data.train))):
        try:
            with diagnostics.explain_translated_keys(), output_to_stderr():
                length_settings, notices = run_length.resolve(_count_prompts(config))
        except InputError:
            if data_is_required:
                raise
    diagnostics.notices[:0] = notices  # the run's length is reported first
    return diagnostics.build_config(translation.settings | length_settings, options.rollgrove_overrides)


def _count_prompts(config: Config) -> int:
    """Return the number of training prompts, after the overlong ones are dropped."""
    from rollgrove.preflight.inputs import load_inputs
    from rollgrove.preflight.user_objects import UserObjects

    # Counting needs no workers, no vLLM, no cluster and no eval set.
    local_settings = {
        "train.workers": 1,
        "rollout.workers": 0,
        "rollout.engine": "builtin",
        "cluster.address": None,
        "data.eval": None,
    }
    inputs = load_inputs(load_config(config, local_settings), UserObjects(), training=True)
    return len(inputs.train_dataset or ())
