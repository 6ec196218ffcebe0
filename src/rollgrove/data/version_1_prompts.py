"""Rendering rows as the first release did, so that a run which that release began can recognize its data."""

import contextlib
from dataclasses import dataclass

from rollgrove.config.data import DataConfig
from rollgrove.data.cells import BadRow
from rollgrove.data.dataset import PromptDataset
from rollgrove.data.overlong import RenderedPrompt
from rollgrove.data.rendering import PromptRenderer
from rollgrove.types import Prompt


@dataclass(frozen=True)
class Version1Comparison:
    """Fills in `dataset.version_1`."""

    config: DataConfig
    old_renderer: PromptRenderer
    dataset: PromptDataset

    def add(self, prompt: Prompt, rendered: RenderedPrompt, tokens: list[int] | None) -> None:
        """Hash a row as the first release did. `tokens` is None if the row is now dropped as overlong."""
        dataset = self.dataset
        old_tokens = None
        with contextlib.suppress(BadRow):
            as_before = RenderedPrompt(self.config, self.old_renderer, list(prompt.messages))
            old_tokens = as_before.fit(self.old_renderer.tokens([as_before.text])[0])
        if old_tokens:
            dataset.version_1.fingerprint.add(prompt.row_index, old_tokens, prompt.answer, prompt.row)
        if old_tokens != tokens:
            dataset.note_change(_describe_change(prompt, rendered.renderer), in_fingerprint=True)
        if tokens and rendered.is_huge:
            dataset.note_change("huge prompts are now cut without being tokenized whole")


def _describe_change(prompt: Prompt, renderer: PromptRenderer) -> str:
    """Return why a prompt has other tokens than in the first release."""
    if prompt.template_variables:
        names = " and ".join(sorted(prompt.template_variables))
        return f"the prompts now include their row's {names} (data.chat_columns=[] keeps them as they were)"
    if renderer.uses_chat_template:
        return "messages and tool calls now reach the chat template in the form that it expects"
    return "a prompt that begins with the BOS token no longer gets a second one"
