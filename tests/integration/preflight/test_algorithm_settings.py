import pytest
from support.algorithms import OWN_PARTS

from rollgrove import InputError, load_config


def test_the_plan_shows_what_a_preset_resolves_to(project, capsys):
    project.train("algorithm={name: dapo, clip_high: 0.3}", "train.steps=1")
    assert "clip_high=0.3 (the preset has 0.28), dual_clip=10.0, aggregation=token-mean" in capsys.readouterr().out
    assert load_config(load_config("config.yaml"), ["algorithm.name=gspo"]).algorithm.loss == "gspo"
    assert load_config("run/config.yaml").algorithm.max_resamples == 9
    other = load_config("run/config.yaml", ["algorithm.name=ppo"]).algorithm
    assert (other.advantage, other.max_resamples, other.clip_high) == ("gae", 0, 0.3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("algorithm.gamma=0.9", "algorithm.advantage is grpo, which never reads it"),
        ("algorithm={name: rloo, advantage_scale: none}", "advantage_scale is none, but"),
        ("algorithm={name: gspo, dual_clip: 3}", "algorithm.loss is gspo"),
        ("algorithm.kl_in=reward", "algorithm.kl_coef is 0"),
        ("algorithm={kl_coef: 1, kl_horizon: 5}", "kl_target is not set"),
        ("algorithm={name: sapo, clip_high: 0.3}", "algorithm.loss is sapo"),
        ("algorithm.reject_by=opsm", "reject_above is not set"),
        ("algorithm={reject_by: mean_k3, reject_below: -1}", "reject_by is mean_k3, which never reads it"),
        ("algorithm={name: gdpo, kl_coef: 0.1, kl_in: reward}", "Put the KL term in the loss"),
        ("algorithm={name: gdpo, advantage_scale: batch}", "within its group"),
        ("algorithm.kl_reference=sft", "Set algorithm.kl_coef above 0"),
        ("algorithm={name: gdpo, gdpo_fields: {digits/a: 0}}", "no field with a weight"),
        ("algorithm={name: gdpo, gdpo_fields: {digit/a: 1}}", "the rewards with a weight are digits"),
        ("critic.lr=0.1", "has no critic"),
        ("algorithm.advantage=rlooo", "Did you mean rloo"),
        ("algorithm.advantage=own.py:short", "a finite number for each"),
        ("algorithm.advantage=own.py:greedy", "filled by name from rewards, lengths"),
        ("algorithm.loss=own.py:summed", "a loss for each token"),
    ],
)
def test_what_would_be_ignored_or_wrong_is_refused(project, settings, message):
    (project.path / "own.py").write_text(OWN_PARTS)
    with pytest.raises(InputError, match=message):
        project.train(settings)
