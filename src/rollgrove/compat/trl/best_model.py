"""`metric_for_best_model`, `load_best_model_at_end` and `save_strategy="best"`.

The `best_*` fields of TRL's `state` name the best `checkpoint-N` folder. They are saved in each such folder, so they
survive a resume in another run folder. The run also gets the metric, under `eval/trl/`, as its `checkpoint.keep_best`.
"""

from pathlib import Path

from transformers import TrainerState

from rollgrove.compat.trl.arguments import GRPOConfig
from rollgrove.compat.trl.checkpoints import OutputDir, read_trainer_state, verify_training_state
from rollgrove.compat.trl.models import UserModel
from rollgrove.config.best_metric import BestMetric
from rollgrove.errors import RunError
from rollgrove.runs.best import read_best
from rollgrove.runs.folder import Checkpoint, RunFolder
from rollgrove.runs.references import RunReference
from rollgrove.utils.text import print_text


def restore_best_state(state: TrainerState, output: OutputDir, args: GRPOConfig, saved_rule: str | None) -> None:
    """Find the best checkpoint of a resumed run. If it is gone, or was selected by another metric, start anew.

    `saved_rule` is the metric by which `state` has selected, if that is known.
    """
    if state.best_metric is None or not args.keeps_best_model:
        return
    if saved_rule not in (None, str(args.best_model_metric)):
        problem = "metric_for_best_model or greater_is_better has changed"
    else:
        # The output_dir may have moved. And another run may have written a checkpoint of the same name since.
        paths = [output.checkpoint_path(state.best_global_step or 0), Path(state.best_model_checkpoint or "")]
        for path in paths:
            saved = read_trainer_state(path)
            if saved and (saved.global_step, saved.best_metric) == (state.best_global_step, state.best_metric):
                state.best_model_checkpoint = str(path)
                return
        problem = f"checkpoint-{state.best_global_step}, the best so far, is gone or was overwritten"
    print_text(f"warning: {problem}. The best model is selected from the evaluations from here on.", error=True)
    state.best_metric = None
    state.best_global_step = None
    state.best_model_checkpoint = None


def finish_with_best_model(state: TrainerState, output: OutputDir, args: GRPOConfig, model: UserModel) -> None:
    """Load the best weights if the arguments ask for that. As in TRL, `save_total_limit=1` leaves only the best."""
    rule = args.best_model_metric
    if rule is None or not args.keeps_best_model:
        return
    if state.best_model_checkpoint is None:
        message = f"no evaluation gave a value of {rule.name}, so there is no best model. trainer.model is the last."
        print_text(f"warning: {message}", error=True)
        return

    folder = Path(state.best_model_checkpoint)
    if args.load_best_model_at_end:
        model.read_weights_from(_exact_weights(folder, output, state, rule).path)
        print_text(f"trainer.model now has the weights of {folder}, with {rule.in_words}, {state.best_metric:.4g}.")
    if args.save_total_limit == 1:
        output.remove_old_checkpoints(save_total_limit=1, protected=[folder])


def _exact_weights(folder: Path, output: OutputDir, state: TrainerState, rule: BestMetric) -> Checkpoint:
    """Return the rollgrove checkpoint of a `checkpoint-N` folder. The model in that folder may be rounded."""
    checkpoint = verify_training_state(folder)
    if checkpoint:
        return checkpoint
    best = read_best(output.run_folder)  # Under `save_only_model`, only the run folder has such a checkpoint.
    if best and best.value == state.best_metric:
        return RunReference(RunFolder(output.run_folder), best.step).checkpoint()
    raise RunError(
        f"{folder} has {rule.in_words}, but no training state from which load_best_model_at_end could load it. "
        "Training has finished: load that folder with from_pretrained."
    )
