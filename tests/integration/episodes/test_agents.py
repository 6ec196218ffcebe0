"""Whole runs with agents on real clients and frameworks, and a tiny model that has learned to call a tool."""

import json
import random
import re
from collections import defaultdict

import openai
import pytest
import torch
from support.episodes import TEMPLATE, call, letters
from support.models import save_tiny, tiny_model
from support.reference import logprobs, relative_error
from support.scripted_agents import ADD, client_for, user
from transformers import AutoModelForCausalLM

import rollgrove
from rollgrove import InputError, RunError
from rollgrove.rollout.builtin.sampler import BuiltinSampler

# Only the tools' names are in the prompt, so that every framework's prompt is one that the model has learned.
SHORT_TEMPLATE = TEMPLATE.replace("tools | tojson", "tools | map(attribute='function.name') | join")
AGENT_FILE = """
from support.scripted_agents import http_for, user

def run(prompt, base_url, api_key):
    with http_for(base_url, api_key) as http:
        for _ in range(2):  # The second request has only the first reply, so it forks.
            response = http.post("chat/completions", json={"messages": [user(prompt)], "max_tokens": 3}, timeout=None)
            prompt = response.json()["choices"][0]["message"]["content"]
    return prompt
"""


@pytest.fixture(scope="session")
def tool_user(tmp_path_factory):
    """A model that calls `add` with a random digit. To the result, or without tools, it says a few random letters."""
    tokenizer = letters(SHORT_TEMPLATE)
    model = tiny_model(vocab_size=len(tokenizer), initializer_range=0.02, attention_dropout=0.0, hidden_size=48)
    rng = random.Random(0)

    def example(digit):
        words = "".join(rng.choices("ab ", k=rng.randrange(1, 5)))
        if digit % 3 == 0:
            return list(map(str, ["<s>", *f"user {words}", "<eos>", "\n", "<s>", *f"assistant {words[::-1]}", "<eos>"]))
        opening = tokenizer.apply_chat_template([user("go")], [ADD], add_generation_prompt=True, tokenize=False)
        text = f"{opening}{call('add', a=digit)}<eos>\n<s>tool {digit + 1}<eos>\n<s>assistant "
        return [*tokenizer.tokenize(text), *words, "<eos>"]

    optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.95))
    for step in range(200):
        rows = [torch.tensor(tokenizer.convert_tokens_to_ids(example(rng.randrange(9)))) for _ in range(4)]
        labels = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-100)
        model(labels.clamp(min=0), labels=labels).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = 1e-2 * (1 - step / 200)
        optimizer.step()
        optimizer.zero_grad()
    folder = tmp_path_factory.mktemp("tool_user")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def train_one_step(project, model, agent, *settings):
    sizes = "rollout.max_new_tokens=100", "train={steps: 1, max_grad_norm: 1000}", "reward=null"
    return project.train(*sizes, *settings, model=model, agent=agent, data=[{"prompt": "go"}] * 2)


def test_an_agent_that_streams_calls_a_tool_and_rewrites_its_history_has_the_plain_gradient(
    project, tool_user, monkeypatch
):
    calls = defaultdict(list)
    generate = BuiltinSampler.generate

    async def recording(self, request, *arguments):
        (reply,) = await generate(self, request, *arguments)
        calls[request.seed_key[:-1]].append((list(request.tokens), list(reply.tokens)))
        return [reply]

    monkeypatch.setattr(BuiltinSampler, "generate", recording)

    def agent(prompt, base_url, api_key):
        client = client_for(base_url, api_key)
        told = []

        def ask(*messages, **options):
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            usage = {"include_usage": True}
            for chunk in client.chat.completions.create(
                model="any", messages=messages, stream=True, stream_options=usage, **options
            ):
                state.handle_chunk(chunk)
            told.append(state.current_completion_snapshot.usage.completion_tokens)
            return state.current_completion_snapshot.choices[0].message

        message = ask(user(prompt), tools=[ADD], max_tokens=80)
        for tool_call in message.tool_calls or []:
            total = json.loads(tool_call.function.arguments).get("a", 0) + 1
            result = {"role": "tool", "tool_call_id": tool_call.id, "content": str(total)}
            message = ask(user(prompt), message.model_dump(), result, tools=[ADD], max_tokens=8)
        ask(user(message.content or ""), max_tokens=8)
        return sum(told)

    run = train_one_step(project, tool_user, agent, "train.micro_batch_tokens=300", "episode.max_context_tokens=250")

    lines = defaultdict(list)
    for line in project.samples("run"):
        lines[line["row_index"], line["sample"]].append(line)
    for branches in lines.values():
        assert len(branches) == 2 and len({(line["advantage"], line["reward"]) for line in branches}) == 1
        assert sum(sum(line["loss_mask"]) for line in branches) == branches[0]["reward"]
    assert run.metrics[0]["episode/forks"] == 1 and run.metrics[0]["episode/turns"] > 2.5
    assert run.metrics[0]["logprob_gap"] < 1e-4

    # The plain method: each call is a sample of its own, with the advantage of its episode.
    model = AutoModelForCausalLM.from_pretrained(tool_user, attn_implementation="eager")
    totals = {episode: sum(len(reply) for _, reply in pairs) for episode, pairs in calls.items()}
    for episode, pairs in calls.items():
        rewards = torch.tensor([total for other, total in totals.items() if other[:-1] == episode[:-1]]).double()
        advantage = float((totals[episode] - rewards.mean()) / (rewards.std() + 1e-6))
        (-advantage * torch.cat(logprobs(model, pairs)).sum() / sum(totals.values())).backward()
    expected = torch.cat([weight.grad.flatten() for _, weight in sorted(model.named_parameters())])
    assert relative_error(project.saved("run", "exp_avg") / (1 - run.config.train.betas[0]), expected) < 1e-5


def add(a: int = 0) -> int:
    """Add one."""
    return a + 1


def openai_agents_sdk():
    import agents

    agents.set_tracing_disabled(True)

    async def run(prompt, base_url, api_key, model):
        async with openai.AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
            chat_model = agents.OpenAIChatCompletionsModel(model, client)
            agent = agents.Agent(name="adder", model=chat_model, tools=[agents.function_tool(add)])
            first = await agents.Runner.run(agent, prompt)
            second = agents.Runner.run_streamed(agent, [*first.to_input_list(), user("ab")])
            async for _ in second.stream_events():
                pass
        return len(first.final_output)

    return run


def langchain():
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    def run(prompt, base_url, api_key, model):
        agent = create_agent(ChatOpenAI(model=model, base_url=base_url, api_key=api_key), [add])
        messages = agent.invoke({"messages": [user(prompt)]})["messages"]
        list(agent.stream({"messages": [*messages, user("ab")]}, stream_mode="messages"))
        return len(messages[-1].content)

    return run


@pytest.mark.parametrize("framework", [openai_agents_sdk, langchain])
def test_an_agent_on_a_framework_trains_without_a_fork(project, tool_user, framework):
    agent = framework()
    penalty = "episode.exception_rewards={ModelBehaviorError: -1}" if framework is openai_agents_sdk else "seed=0"
    (record,) = train_one_step(project, tool_user, agent, penalty, "rollout.max_new_tokens=250").metrics
    assert (record["episode/forks"], record["episode/failed"]) == (0, 0)
    assert record["episode/tool_calls"] >= 6 and record["episode/turns"] > 2.5
    assert record["grad_norm"] > 0 and record["logprob_gap"] < 1e-4


@pytest.fixture
def agent_project(project):
    (project.path / "agent.py").write_text(AGENT_FILE)
    return project


def test_an_agent_learns_under_staleness(agent_project):
    sizes = "rollout={max_staleness: 1, samples_per_prompt: 6}", "train={steps: 12, lr: 1e-2}"
    run = agent_project.train(*sizes, "episode.agent=agent.py:run")
    rewards = [record["reward/mean"] for record in run.metrics]
    assert sum(rewards[-3:]) > sum(rewards[:3]) + 0.5
    assert all(record["logprob_gap"] < 1e-4 for record in run.metrics)


def test_an_agent_resumes_and_is_evaluated_tried_and_planned(agent_project, capsys):
    settings = "episode.agent=agent.py:run", "data.eval=test.jsonl"
    for steps, output in ((1, "run"), (2, "run"), (2, "unbroken")):
        run = agent_project.train(*settings, f"train.steps={steps}", f"output={output}")
    tokens = [[line["tokens"] for line in agent_project.samples(output)] for output in ("run", "unbroken")]
    assert tokens[0] == tokens[1]
    printed = capsys.readouterr().out
    assert "8 turns of the agent run" in printed
    assert re.search(r"\n  '\d+\+\d+=' -> '[^']*' \(reward", printed)  # only the branch that was scored

    assert rollgrove.evaluate("run").scores["reward"] == run.metrics[-1]["eval/reward"]
    assert len(rollgrove.try_config("run", prompts=2).groups) == 2
    rollgrove.plan_training("config.yaml", [*settings, "output=other", "model.device=auto"], hardware="1xH100")


def test_one_task_has_an_agent_and_another_an_environment(agent_project):
    tasks = [
        {"name": "a", "data": {"train": "train.jsonl"}, "episode": {"agent": "agent.py:run"}},
        {"name": "b", "data": {"train": "train.jsonl"}, "episode": {"environment": "support.episodes:Chatty"}},
    ]
    limits = {"episode.max_context_tokens": 50, "episode.max_observation_tokens": 9}
    run = rollgrove.train("config.yaml", {"data": None, "tasks": tasks, "train.steps": 1, **limits})
    assert run.metrics[0]["tasks/a/episode/turns"] == 2 and run.metrics[0]["tasks/b/episode/turns"] >= 1


def test_an_agent_is_distilled_without_a_reward(agent_project):
    teacher = f"teacher.path={save_tiny(agent_project.path / 'teacher', seed=1)}"
    settings = "episode.agent=agent.py:run", "reward=null", "algorithm.name=distill", teacher
    (record,) = agent_project.train(*settings, "train={steps: 1, prompts_per_step: 1}").metrics
    assert record["episode/failed"] == 0 and record["grad_norm"] > 0


def test_failing_agents_stop_the_run_with_their_error(project):
    with pytest.raises(RunError, match=r"(?s)The agent failed.*ZeroDivisionError"):
        project.train("rollout.samples_per_prompt=8", agent=lambda base_url, api_key: 1 / 0)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["episode.max_context_tokens=5000"], "only 4,096 positions"),
        (["episode.max_context_tokens=4"], "Raise episode.max_context_tokens"),
        (["episode.agent=run"], "Name it as file.py:function"),
        (["episode={agent: null, tools: calculator, max_context_tokens: 9}"], "there is no episode.agent"),
    ],
)
def test_wrong_settings_are_refused(agent_project, settings, message):
    with pytest.raises(InputError, match=message):
        agent_project.train("episode.agent=agent.py:run", *settings)
