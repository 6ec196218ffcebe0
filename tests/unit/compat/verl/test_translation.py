"""Translating verl's keys into rollgrove's settings."""

import json
import math
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet

from rollgrove import InputError
from rollgrove.compat import machine
from rollgrove.compat.verl import placement
from rollgrove.compat.verl.hydra_arguments import parse_hydra_arguments
from rollgrove.compat.verl.keys import KEYS, canonical_key, expand_prefix, look_up
from rollgrove.compat.verl.scorers import by_data_source
from rollgrove.compat.verl.settings import VerlSettings
from rollgrove.compat.verl.translate import translate
from rollgrove.plan.training_plan import Plan
from rollgrove.runs.identity import experiment

VERL_KEY_LIST = [line.split(" ", 2) for line in (Path(__file__).parent / "verl_keys.txt").read_text().splitlines()[2:]]
GRPO = "algorithm.adv_estimator=grpo arr.rollout.n=4"
ASYNC = "recipe.fully_async_policy.fully_async_main"
LOSS_MODE = "arr.actor.policy_loss.loss_mode"
RS = "algorithm.rollout_correction.rollout_rs"
GDPO = "algorithm.adv_estimator=gdpo algorithm.gdpo_reward_keys=[acc,score]"
DISTILL = (
    "distillation.enabled=True distillation.teacher_models.teacher_model.model_path=big "
    "distillation.distillation_loss={loss_mode:k1,use_policy_gradient:True,distillation_loss_coef:0.5}"
)


@pytest.fixture(autouse=True)
def machine_without_gpus(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr(placement, "count_gpus", lambda: 0)


def translated(arguments, module=None, prompts=1000):
    """Return the config, and the notices as one string."""
    result = translate(
        [expand_prefix(argument) for argument in (arguments.split() if isinstance(arguments, str) else arguments)],
        module,
    )
    length_settings, notices = result.run_length.resolve(prompts)
    return result.diagnostics.build_config(result.settings | length_settings), "\n".join(
        notices + result.diagnostics.notices
    )


def flat(*arguments, **options):
    return translated(*arguments, **options)[0].flat()


def refusal(*arguments):
    with pytest.raises(InputError) as caught:
        translated(*arguments)
    return str(caught.value)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-6", 1e-6),
        ("1_000", 1000),
        ("007", "007"),
        ("TRUE", True),
        ("Null", None),
        ("None", "None"),
        ("", ""),
        ("'3'", "3"),
        ("0.5_2.0", "0.5_2.0"),
        ("~/a b/c=d.parquet", "~/a b/c=d.parquet"),
        (r"a\,b", "a,b"),
        ("['console', \"wandb\"]", ["console", "wandb"]),
        ("[[1,2],[],{a:b}]", [[1, 2], [], {"a": "b"}]),
        ("{type: yarn, factor:4.0}", {"type": "yarn", "factor": 4.0}),
        (r'"\nPut it in \boxed{}, \"so\""', r'\nPut it in \boxed{}, "so"'),
        ("[${oc.env:A,b},c]", ["${oc.env:A,b}", "c"]),
    ],
)
def test_values_are_parsed_as_in_hydra(text, value):
    parsed = parse_hydra_arguments([f"++a.b={text}"])
    assert (parsed.overrides, parsed.errors) == ([("a.b", value)], [])
    assert type(parsed.overrides[0][1]) is type(value)


@pytest.mark.parametrize(
    "argument", ["a=1,2", "a=[1,2", "a='b", "a={b}", "a='b'c", "--multirun", "word", "a=" + "[" * 5000]
)
def test_malformed_arguments_are_errors(argument):
    assert len(parse_hydra_arguments([argument]).errors) == 1


def test_later_overrides_win_and_interpolations_follow_them(monkeypatch):
    monkeypatch.setenv("ROOT", "/somewhere")
    config = flat(
        f"{GRPO} +size=8 data.train_batch_size=2 data.train_batch_size=${{size}} ++size=16 arr.actor.optim.lr=3 "
        "~arr.actor.optim.lr arr.actor.ppo_mini_batch_size=${data.train_batch_size} trainer.experiment_name=n${size} "
        "data.train_files=${oc.env:ROOT}/${oc.env:NOT_SET,a}.parquet data.max_response_length=${.max_prompt_length} "
        "arr.actor.optim={weight_decay:0.5} arr.rollout.response_length=${data.max_response_length}"
    )
    assert [config[f"train.{key}"] for key in ("prompts_per_step", "prompts_per_update", "lr")] == [16, 16, 1e-6]
    assert (config["data.train"], config["output"]) == (["/somewhere/a.parquet"], "checkpoints/verl_examples/n16")
    assert (config["rollout.max_new_tokens"], config["train.weight_decay"]) == (512, 0.5)
    assert "refers to itself" in refusal("data.seed=${arr.rollout.seed} arr.rollout.seed=${data.seed}")
    assert "nothing.here has no value" in refusal("data.seed=${nothing.here}")


def test_user_config_files_are_read(tmp_path):
    (tmp_path / "conf").mkdir()
    (tmp_path / "conf/base.yaml").write_text("defaults: [ppo_trainer, _self_]\ndata: {seed: 1, train_batch_size: 6}")
    (tmp_path / "conf/mine.yaml").write_text(
        "hydra: {searchpath: [x]}\ndefaults: [base]\ndata: {seed: 2, shuffle: false}"
    )
    config = flat(f"--config-path {tmp_path}/conf --config-name=mine data.shuffle=True")
    assert (config["seed"], config["train.prompts_per_step"], config["data.shuffle"]) == (2, 6, True)
    (tmp_path / "verl/trainer/config").mkdir(parents=True)
    (tmp_path / "verl/trainer/config/ppo_trainer.yaml").write_text("data: {seed: 3}")
    assert "ppo_trainer.yaml is not read, since it looks like the config that ships with verl" in translated("")[1]
    assert "Did you mean ppo_trainer" in refusal("--config-name=ppo_traner")
    assert flat("-cn fully_async_ppo_trainer.yaml")["rollout.max_staleness"] == 1


def test_unset_keys_have_verls_defaults():
    expected = {
        "algorithm.advantage": "gae",
        "algorithm.dual_clip": 3.0,
        "algorithm.kl_coef": 0.0,
        "algorithm.importance": "none",
        "train.prompts_per_step": 1024,
        "train.prompts_per_update": 256,
        "train.epochs": 30,
        "train.weight_decay": 0.01,
        "data.drop_last": True,
        "data.overlong": "refuse",
        "data.max_prompt_tokens": 512,
        "rollout.samples_per_prompt": 1,
        "checkpoint.keep": None,
    }
    assert flat("").items() >= expected.items()


def test_every_key_of_verl_is_classified_and_has_its_default():
    assert len(VERL_KEY_LIST) > 1400
    assert [
        key for _, key, *_ in VERL_KEY_LIST if not look_up(canonical_key(key)) and key != "actor_rollout_ref.ref.model"
    ] == []
    defaults = {key: json.loads(text[0]) for version, key, *text in VERL_KEY_LIST if text and version == "0.9.1"}
    table_defaults = {key: KEYS[key].values[0] for key in defaults if key in KEYS and KEYS[key].values}
    # The critic's keys are null in the table if they follow the actor's.
    assert (
        len(table_defaults) > 130
        and {key for key, value in table_defaults.items() if value not in (defaults[key], None)} == set()
    )


@pytest.mark.parametrize("versions", [("0.9.1",), ("0.8.0", "0.7.1", "0.7.0", "0.6.1", "0.6.0", "0.5.0", "0.4.1")])
def test_spelling_out_verls_defaults_changes_nothing(versions, tmp_path):
    other_trainers = ("async_training.", "rollout.", "hydra.", "data.gen_batch_size")
    lines = [
        f"{key}: {text[0]}"
        for version, key, *text in VERL_KEY_LIST
        if text and version in versions and not key.startswith(other_trainers)
    ]
    (tmp_path / "all.yaml").write_text("\n".join(lines))
    assert flat(f"-cp {tmp_path} -cn all data.val_files=[] trainer.logger=console") == flat("")


def test_trackers_are_those_that_a_script_names_and_that_exist():
    config, notices = translated(
        "trainer.logger=[console,mlflow,swanlab] trainer.project_name=p trainer.experiment_name=e"
    )
    assert (config.log.trackers, config.log.project, config.log.name) == (("mlflow",), "p", "e")
    assert "nothing is sent to swanlab" in str(notices) and not translated("")[0].log.trackers


def test_a_key_that_is_set_changes_the_config_or_is_reported_or_refused():
    base = f"{GRPO} data.val_files=held-out"
    baseline = translated(base)
    for key, entry in KEYS.items():
        name = key.replace("*", "anything")
        default = entry.values[0] if entry.values else None
        value = {bool: str(not default), int: "7", float: "0.75"}.get(type(default), "9")
        try:
            config, notices = translated(f"{base} {name}={value}")
        except InputError:
            assert entry.kind in ("translated", "unsupported"), name
        else:
            assert entry.kind != "unsupported" and (config, notices) != baseline, name


def test_all_refusals_come_at_once():
    text = refusal(
        "algorithm.adv_estimator=gpg data.trian_batch_size=4 actor.optim.lr=1 arr.rollout.multi_turn.enable=True "
        "arr.actor.fsdp_config.param_ofload=True data.max_prompt_length=long arr.rollout.temperature=0 a=[1"
    )
    for part in (
        "algorithm.adv_estimator is 'gpg'",
        "Did you mean data.train_batch_size?",
        "Did you mean actor_rollout_ref.actor.optim.lr?",
        "multi_turn.enable is True",
        "fsdp_config.param_offload?",
        "'long', but it should be a number",
        "rollout.temperature comes from actor_rollout_ref.rollout.temperature",
        "lacks a closing ]",
    ):
        assert part in text


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("arr.actor.clip_ratio=0.1", {"algorithm.clip_low": 0.2, "algorithm.clip_high": 0.2}),
        ("arr.actor.clip_ratio=0.1 arr.actor.clip_ratio_low=null", {"algorithm.clip_low": 0.1}),
        ("algorithm.norm_adv_by_std_in_grpo=False", {"algorithm.advantage_scale": "none"}),
        ("arr.actor.policy_loss.loss_mode=gspo", {"algorithm.loss": "gspo", "algorithm.aggregation": "token-mean"}),
        (
            "arr.actor.use_kl_loss=True algorithm.kl_ctrl.kl_coef=0",
            {"algorithm.kl_coef": 0.001, "algorithm.kl_estimator": "k3_capped", "algorithm.kl_in": "loss"},
        ),
        ("arr.actor.use_kl_loss=True arr.actor.kl_loss_type=k3+", {"algorithm.kl_estimator": "k2"}),
        (
            "algorithm.use_kl_in_reward=True algorithm.kl_ctrl.type=adaptive algorithm.kl_penalty=abs",
            {"algorithm.kl_in": "reward", "algorithm.kl_target": 0.1, "algorithm.kl_estimator": "abs"},
        ),
        ("algorithm.adv_estimator=gae trainer.critic_warmup=5", {"critic.warmup_steps": 4, "critic.lr": 1e-5}),
        ("algorithm.rollout_correction.rollout_is=sequence", {"algorithm.importance_level": "sequence"}),
        (
            "algorithm.rollout_correction={rollout_is:token,rollout_is_threshold:0.5_4.0}",
            {"algorithm.importance": "mask", "algorithm.importance_min": 0.5, "algorithm.importance_max": 4.0},
        ),
        ("algorithm.rollout_is=True algorithm.rollout_is_threshold=3", {"algorithm.importance_max": 3.0}),
        (
            f"{LOSS_MODE}=dppo_tv arr.actor.clip_ratio_low=0.15",
            {
                "algorithm.loss": "dppo",
                "algorithm.clip_low": 0.15,
                "algorithm.dual_clip": 3,
                "algorithm.importance": "none",
            },
        ),
        (f"{LOSS_MODE}=dppo_kl", {"algorithm.loss": "dppo_kl", "algorithm.dual_clip": 3}),
        (
            f"{LOSS_MODE}=sapo arr.actor.tau_neg=2 arr.actor.clip_ratio_high=0.28",
            {"algorithm.sapo_tau_pos": 1, "algorithm.sapo_tau_neg": 2, "algorithm.aggregation": "seq-mean-token-mean"},
        ),
        (
            f"{GDPO} algorithm.gdpo_reward_weights=[2,1]",
            {
                "algorithm.advantage": "gdpo_whitened",
                "algorithm.gdpo_fields": {"by_data_source/acc": 2, "by_data_source": 1},
            },
        ),
        (
            f"{RS}=seq_sum_k1 {RS}_threshold=0.5_4.0",
            {
                "algorithm.reject_by": "sum_k1",
                "algorithm.reject_below": math.log(0.5),
                "algorithm.reject_above": math.log(4),
            },
        ),
        (f"{RS}=seq_mean_k1 {RS}_threshold=2", {"algorithm.reject_below": math.log(0.5)}),
        (
            f"{RS}=geometric {RS}_threshold=4 {RS}_threshold_lower=0.5",
            {
                "algorithm.reject_by": "mean_k1",
                "algorithm.reject_below": -math.log(4),
                "algorithm.reject_above": math.log(2),
            },
        ),
        (f"{RS}=seq_max_k2 {RS}_threshold=2.5", {"algorithm.reject_by": "max_k2", "algorithm.reject_above": 2.5}),
        ("arr.actor.use_kl_loss=True +arr.ref.model.path=sft", {"algorithm.kl_reference": "sft"}),
        ("+arr.ref.model.path=sft", {"algorithm.kl_reference": None}),
        ("algorithm.adv_estimator=gae critic.model={path:rm,tokenizer_path:rm}", {"critic.path": "rm"}),
        (DISTILL, {"algorithm.name": "grpo", "teacher.path": "big", "teacher.weight": 0.5, "teacher.clip": None}),
        (
            f"{DISTILL} distillation.distillation_loss={{use_task_rewards:False,loss_max_clamp:10}} "
            "distillation.distillation_loss.clip_ratio_high=0.3 arr.actor.use_kl_loss=True arr.rollout.n=1",
            {
                "algorithm.name": "distill",
                "algorithm.clip_high": 0.3,
                "algorithm.kl_coef": 0,
                "teacher.weight": 1,
                "teacher.clip": 10,
            },
        ),
        ("trainer.device=gpu", {"model.device": "auto"}),
        ("data.truncation=middle", {"data.overlong": "cut_middle"}),
        ("data.trust_remote_code=True", {"model.trust_remote_code": True}),
        (
            "+arr.model.override_config.{max_position_embeddings=99 attention_dropout=0. attn_implementation=sdpa}",
            {"model.overrides": {"max_position_embeddings": 99}},
        ),
        ("+data.suffix_prompt='\\boxed{}{x}'", {"data.prompt_template": "{prompt}\\boxed{{}}{{x}}"}),
        ("arr.rollout.val_kwargs.n=8 data.val_files=v", {"eval.samples_per_prompt": 1, "eval.temperature": 0.0}),
        ("arr.rollout.val_kwargs={n:8,temperature:1} data.val_files=v", {"eval.samples_per_prompt": 8}),
        ("data.train_batch_size=64 data.gen_batch_size=1", {"train.prompts_per_step": 64}),
        ("trainer.val_before_train=False data.val_files=v", {"data.eval": None}),
        ("trainer.val_before_train=False trainer.test_freq=3 data.val_files=v", {"eval.at_start": False}),
        ("arr.actor.strategy=megatron arr.actor.megatron.context_parallel_size=2 arr.rollout.name=sglang", {}),
        (
            "reward_model.reward_manager=ttrl +reward_model.reward_kwargs.n_votes_per_prompt=9",
            {"ttrl.votes_per_prompt": 9, "rollout.samples_per_prompt": 4},
        ),
    ],
)
def test_keys_are_translated(arguments, expected):
    prefix, brace, rest = arguments.partition(".{")
    arguments = " ".join(f"{prefix}.{argument}" for argument in rest.rstrip("}").split()) if brace else arguments
    assert flat(f"{GRPO} {arguments}").items() >= expected.items()


def test_the_actors_path_as_reference_and_critic_changes_nothing():
    ppo = "arr.model.path=~/m arr.actor.use_kl_loss=True"
    assert flat(f"{ppo} critic.model.path=~/m +arr.ref.model.path=~/m") == flat(ppo)


def test_a_reward_model_can_be_trusted():
    keys = "reward_model.enable=True reward_model.model.path=org/rm reward_model.model.trust_remote_code=True"
    config, _ = translated(f"{GRPO} {keys}")
    assert config.reward.functions[0].kwargs == {"model": "org/rm", "trust_remote_code": True}


def test_lora():
    lora = flat(f"{GRPO} arr.model.lora_rank=32 arr.model.target_modules=[q_proj]")["model.lora"]
    assert (lora["rank"], lora["alpha"], lora["targets"]) == (32, 16, ["q_proj"])


def test_the_learning_rate_matches_verls_at_every_step():
    optim = "arr.actor.optim={lr:1,warmup_style:cosine,lr_warmup_steps_ratio:0.03,min_lr_ratio:0.1}"
    plan = Plan(translated(f"{GRPO} data.train_batch_size=32 trainer.total_epochs=10 {optim}")[0], 500)
    verl_learning_rates = [
        s / 4 if s < 4 else 0.1 + 0.9 * (1 + math.cos(math.pi * (s - 4) / 146)) / 2 for s in range(150)
    ]
    assert [plan.lr(step) for step in range(1, plan.steps + 1)] == pytest.approx(verl_learning_rates)


def test_dapo():
    config, notices = translated(
        f"{GRPO} data.train_batch_size=100 data.gen_batch_size=300 trainer.total_epochs=2 "
        "algorithm.filter_groups={enable:True,metric:acc,max_num_gen_batches:10} "
        "reward_model.overlong_buffer={enable:True,len:64,penalty_factor:0.5}",
        "recipe.dapo.main_dapo",
    )
    assert (config.algorithm.max_resamples, config.algorithm.resample_by) == (29, "by_data_source/acc")
    assert (config.train.prompts_per_step, config.train.steps) == (100, 6) and "gen_batch_size" in notices
    penalty = config.reward.functions[1]
    assert (penalty.function, penalty.weight, penalty.kwargs) == ("overlong", 0.5, {"buffer": 64})


@pytest.mark.parametrize(
    ("arguments", "module", "prompt_draws", "expected_notice"),
    [
        ("trainer.total_training_steps=1000", None, 16000, ""),
        (
            "trainer.total_training_steps=1000 trainer.total_epochs=2",
            None,
            128,
            "total_epochs is 2, which is the tighter",
        ),
        ("trainer.total_training_steps=3 trainer.total_epochs=2", None, 48, "steps is 3, which is the tighter"),
        ("", ASYNC, 96, "total_rollout_steps is 100 by default, which is the tighter"),
        ("rollout.total_epochs=50", ASYNC, 3500, ""),
        ("rollout.total_epochs=50 trainer.total_epochs=50 rollout.total_rollout_steps=3500", ASYNC, 3488, "tighter"),
        ("rollout.total_rollout_steps=64000", ASYNC, 64000, ""),
        ("rollout.total_epochs=50 rollout.total_rollout_steps=320", ASYNC, 320, "steps is 320, which is the tighter"),
    ],
)
def test_only_the_limits_that_are_set_end_a_run(arguments, module, prompt_draws, expected_notice):
    config, notices = translated(
        f"{GRPO} data.train_batch_size=16 arr.actor.ppo_mini_batch_size=4 {arguments}", module, 70
    )
    assert Plan(config, 70).num_prompt_draws == prompt_draws and expected_notice in notices


def test_async():
    config, notices = translated(f"{GRPO} arr.actor.ppo_mini_batch_size=5 async_training.require_batches=2", ASYNC)
    assert (config.train.prompts_per_step, config.train.prompts_per_update) == (40, 5)
    assert (config.rollout.max_staleness, config.importance) == (1, "bypass") and "rounded up" in notices
    assert flat(f"{GRPO} async_training.compute_prox_log_prob=True")["algorithm.importance"] == "none"
    text = refusal(f"{GRPO} rollout.total_epochs=50 trainer.total_epochs=30", ASYNC)
    assert "rollout.total_epochs is 50 and trainer.total_epochs is 30" in text


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ("arr.rollout.n=1", "comes from actor_rollout_ref.rollout.n"),
        ("ttrl.enable=True ttrl.n_samples_per_prompt=8", "ttrl.n_samples_per_prompt is 8"),
        ("arr.actor.use_kl_loss=True algorithm.use_kl_in_reward=True", "one KL term"),
        ("algorithm.adv_estimator=gae critic.model.tokenizer_path=other", "tokenizer_path is 'other'"),
        (f"{LOSS_MODE}=sapo arr.actor.use_kl_loss=True", "Set it to seq-mean-token-mean"),
        ("algorithm.adv_estimator=gdpo", "gdpo_reward_keys is null by default"),
        (f"{GDPO} algorithm.gdpo_reward_weights=[1]", "a number for each"),
        (f"{GDPO} algorithm.use_kl_in_reward=True", "algorithm.kl_in comes from"),
        (f"{RS}=token_k1 {RS}_threshold=2", "only whole sequences"),
        (f"{RS}=seq_mean_k1", "rollout_rs_threshold is null by default"),
        (f"{RS}=seq_mean_k1 {RS}_threshold=1.5_2.0", "a range around 1"),
        (f"{RS}=seq_mean_k3 {RS}_threshold=0.5_2.0", "should be a number"),
        ("distillation.enabled=True", "distillation needs a teacher"),
        (f"{DISTILL} distillation.distillation_loss.loss_mode=forward_kl_topk", "Set it to k1"),
        (f"{DISTILL} distillation.distillation_loss.use_policy_gradient=False", "Set it to True"),
        (f"{DISTILL} distillation.teacher_models.second.model_path=b", "one teacher"),
        (f"{DISTILL} distillation.distillation_loss.los_max_clamp=1", "los_max_clamp"),
        (f"{DISTILL} arr.actor.clip_ratio_high=0.28", "share one policy loss"),
        (
            "algorithm.adv_estimator=gae arr.actor.optim.weight_decay=0.1",
            "critic.optim.weight_decay is 0.01 by default",
        ),
        (
            "algorithm.adv_estimator=gae critic.model.path=rm +critic.model.override_config.rope_theta=9 "
            "+arr.model.override_config.rope_theta=9",
            "loaded as it was saved",
        ),
        ("algorithm.adv_estimator=gae critic.optim.lr_warmup_steps_ratio=0.1", "constant learning rate"),
        ("+arr.model.override_config.attention_dropout=0.1", "dropout is always off"),
        ("arr.actor.fsdp_config.qat.enable=True", "qat.enable is True"),
        ("arr.actor.optim.warmup_style=cosine arr.actor.optim.lr_scheduler_type=constant", "one setting"),
    ],
)
def test_refusals(arguments, named):
    assert named in refusal(f"{GRPO} {arguments}")


@pytest.mark.parametrize(
    ("gpus", "arguments", "module", "expected_placement"),
    [
        (0, "", None, (1, 0, "builtin", 1, None)),
        (3, "", None, (3, 0, "vllm", 2, None)),
        (8, "trainer.n_gpus_per_node=1", None, (1, 0, "vllm", 1, None)),
        (8, "trainer.n_gpus_per_node=4 rollout.n_gpus_per_node=4", ASYNC, (4, 2, "vllm", 2, None)),
        (3, "arr.rollout.top_p=0.9", ASYNC, (2, 1, "builtin", 1, None)),
        (1, f"arr.rollout.top_p=0.9 {RS}=seq_mean_k1 {RS}_threshold=2", None, (1, 0, "builtin", 1, None)),
        (1, "", ASYNC, (1, 0, "vllm", 1, None)),
        (1, "trainer.nnodes=2", None, (16, 0, "builtin", 1, "auto")),
    ],
)
def test_placement_does_not_change_the_experiment(monkeypatch, gpus, arguments, module, expected_placement):
    cpu_config = translated(f"{GRPO} {arguments}", module)[0]
    monkeypatch.setattr(placement, "count_gpus", lambda: gpus)
    monkeypatch.setattr(machine.importlib.util, "find_spec", lambda name: name)
    config = translated(f"{GRPO} {arguments}", module)[0]
    keys = ("train.workers", "rollout.workers", "rollout.engine", "vllm.tensor_parallel", "cluster.address")
    assert tuple(map(config.flat().get, keys)) == expected_placement and experiment(config) == experiment(cpu_config)


def test_ttrls_reward_file(tmp_path):
    path = tmp_path / "verl/utils/reward_score/ttrl_math/__init__.py"
    arguments = f"{GRPO} ttrl.enable=True custom_reward_function.path={path} custom_reward_function.name=reward_func"
    path.parent.mkdir(parents=True)
    for source, function, expected_notice in (
        (None, "math", "is missing"),
        ("from verl.utils import x", "math", "needs verl"),
        ("def reward_func(): ...", f"{path}:reward_func", ""),
    ):
        if source:
            path.write_text(source)
        config, notices = translated(arguments)
        assert config.reward.functions[0].function == function and expected_notice in notices


def test_the_output_folder_avoids_other_files_and_runs(tmp_path):
    def output(more=""):
        return Path(flat(f"{GRPO} trainer.default_local_dir=out {more}")["output"]).as_posix()

    assert output() == "out"
    (tmp_path / "out/rollgrove").mkdir(parents=True)
    (tmp_path / "out/train.log").touch()
    (tmp_path / "out/rollgrove/run.json").touch()
    assert (output(), output("trainer.resume_mode=disable")) == ("out/rollgrove", "out/rollgrove-2")


@pytest.mark.parametrize(
    ("source", "completion", "truth", "score"),
    [
        ("openai/gsm8k", "#### 3\nNo: #### 1,200", "1200", 1),
        ("openai/gsm8k", "#### 12" + " " * 300, "12", 0),
        ("openai/gsm8k", "It is 12.", "12", 0),
        ("lighteval/MATH", r"\boxed{1} or \boxed{\dfrac12}", r"\frac{1}{2}", 1),
        ("math_dapo", "Answer: 3\nanswer: **$34$**.", "34", 1),
        ("aime2024", r"So \boxed{34}", "34", 1),
        ("math_dapo", "Answer: 35", "34", -1),
        ("math_dapo", "34", "34", -1),
    ],
)
def test_scorers_by_data_source(source, completion, truth, score):
    result = by_data_source(source, completion, truth)
    assert (result["score"], result["acc"]) == (score, score == 1)


def test_a_subtree_excludes_keys_with_their_own_table_entries():
    verl = VerlSettings([("reward_model.reward_kwargs", {"a": {"b": 1}, "overlong_buffer_cfg": {"len": 3}})])
    assert verl.get_subtree("reward.reward_kwargs") == {"a": {"b": 1}}


def test_the_actors_dtype_is_the_saved_one_and_lora_dropout_gets_a_notice():
    config, notices = translated(f"{GRPO} arr.actor.fsdp_config.model_dtype=bfloat16 arr.model.lora.dropout=0.05")
    assert config.model.export_dtype == "bf16" and flat(GRPO)["model.export_dtype"] == "fp32"
    assert "dropout is always off" in notices


@pytest.mark.parametrize(
    ("setting", "saves_model", "notice"),
    [
        ("", False, None),
        ("arr.actor.checkpoint.save_contents=[model,optimizer,extra,hf_model]", True, None),
        ("arr.actor.checkpoint.contents=[hf_model]", True, "a checkpoint always has the weights, the optimizer"),
        ("arr.actor.checkpoint.save_contents=[model,optimizer,extra,hfmodel]", False, "Did you mean hf_model?"),
    ],
)
def test_hf_model_makes_each_checkpoint_a_model(setting, saves_model, notice):
    config, notices = translated(f"{GRPO} {setting}")
    assert config.checkpoint.save_model == saves_model
    assert notice in notices if notice else "contents" not in notices


@pytest.mark.parametrize(
    ("arguments", "trains_vision"),
    [
        ("", True),
        ("arr.actor.freeze_vision_tower=True", False),
        ("arr.model.lora_rank=8", True),
        ("arr.model.lora_rank=8 arr.model.exclude_modules='.*visual.*'", False),
        ("arr.model.lora.rank=8", False),
        ("arr.model.lora={rank:8,freeze_vision_model:False,freeze_vision_projection:False}", True),
    ],
)
def test_the_vision_tower_is_trained_as_in_verl_if_the_data_has_images(tmp_path, arguments, trains_vision):
    for name, photos in (("pictures", [{"bytes": b"a file"}]), ("words", [])):
        rows = [{"prompt": "?", "photos": []}] * 300 + [{"prompt": "?", "photos": photos}]
        parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / f"{name}.parquet")
    keys = f"{GRPO} {arguments} data.image_key=photos +data.mm_processor_kwargs.max_pixels=9"

    config, _ = translated(f"{keys} data.train_files=pictures.parquet")
    assert (config.model.train_vision, config.data.image_column) == (trains_vision, "photos")
    assert config.model.processor_kwargs == {"max_pixels": 9}
    config, notices = translated(f"{keys} data.train_files=words.parquet")
    assert not config.model.train_vision and config.data.image_column is None and "data.image_key" in notices


def test_a_text_model_leaves_the_images_alone(tmp_path, model_folder):
    (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "?", "images": ["a.png"]}))
    config, _ = translated(f"{GRPO} data.train_files=rows.jsonl arr.model.path={model_folder}")
    assert not config.model.train_vision and config.data.image_column is None


def test_routing_replay_and_adapters_for_experts_need_the_built_in_sampler(monkeypatch):
    monkeypatch.setattr(placement, "count_gpus", lambda: 8)
    monkeypatch.setattr(placement, "why_vllm_is_unusable", lambda *_: None)
    assert flat(GRPO)["rollout.engine"] == "vllm"
    for mode in ("R2", "R3"):
        config, notices = translated(f"{GRPO} arr.actor.megatron.router_replay.mode={mode}")
        assert config.train.routing_replay and config.rollout.engine == "builtin"
        assert ("replays the sampler's" in notices) == (mode == "R2")
    config, _ = translated(f"{GRPO} arr.model.lora_rank=8 arr.model.target_parameters=[mlp.experts.down_proj]")
    assert config.model.lora.targets == ("all-linear", "mlp.experts.down_proj") and config.rollout.engine == "builtin"


@pytest.mark.parametrize(
    ("completion", "score"),
    [(r"<think>Hm.</think> \boxed{3}", 1), (r"\boxed{3}", 0.9), (r"<think></think>\boxed{4}", 0.1), ("<think>3", 0)],
)
def test_geometry3k_gives_a_tenth_for_the_format(completion, score):
    assert by_data_source("hiyouga/geometry3k", completion, "3")["score"] == score
