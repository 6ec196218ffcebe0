"""SFT's loss mask over the chat templates of the trl package."""

import pytest
from support.chat_models import TRL_TEMPLATES, byte_tokenizer
from support.sft_data import assistant, build_sft, trained_turns, user

from rollgrove.data.sft import transcripts
from rollgrove.data.sft.replies import ReplyWriter
from rollgrove.model.loading.turn_format import DummyChat, find_turn_end

PARAMETERS = {"type": "object", "properties": {"x": {"type": "integer", "description": "A number."}}, "required": ["x"]}
TOOL = {"type": "function", "function": {"name": "double", "description": "Doubles.", "parameters": PARAMETERS}}
CALL = {"type": "function", "id": "call00000", "function": {"name": "double", "arguments": {"x": 21}}}
RESULT = {"role": "tool", "name": "double", "tool_call_id": "call00000", "content": "RESULT"}
PLAIN = [user("QUESTION1"), assistant("REPLY1"), user("QUESTION2"), assistant("REPLY2")]
THINKING = [
    user("QUESTION1"),
    assistant("<think>\nTHOUGHT1\n</think>\n\nREPLY1"),
    user("QUESTION2"),
    assistant("<think>\nTHOUGHT2\n</think>\n\nREPLY2"),
]
CALLING = [user("QUESTION1"), assistant("", tool_calls=[CALL]), RESULT, assistant("REPLY2")]
ROWS = [{"messages": PLAIN}, {"messages": THINKING}, {"messages": CALLING, "tools": [TOOL]}]
WORDS = ("QUESTION1", "QUESTION2", "RESULT", "THOUGHT1", "THOUGHT2", "REPLY1", "REPLY2", "double")
TRAINED_WORDS = [[["REPLY1"], ["REPLY2"]], [["THOUGHT1", "REPLY1"], ["THOUGHT2", "REPLY2"]], [["double"], ["REPLY2"]]]

# Each name also stands for its variant `_training`. No template refuses the plain conversation.
THINKING_IS_OFF = {
    *("deepseekv3_v5", "deepseekv3_v6", "gemma4_v6", "gemma4_v7", "gemma4_v8", "gemma4_v9", "gemma4_v10"),
    *("laguna", "laguna_v2", "laguna_v3", "qwen3_5_nothink"),
}
WRITES_NO_CALLS = {"lfm2", "lfm2_v3"}
# These tokens end a tool call. The real models have them among their EOS tokens.
CALL_ENDINGS = ("<|call|>", "<|tool_response>", "<|observation|>")


def render(tokenizer, messages, as_parts, **options):
    if as_parts:
        messages = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    return tokenizer.apply_chat_template(messages, **options)


def check_contexts(built, prompt, messages):
    """Each turn must follow exactly the tokens that transformers gives a sampler for it."""
    template = built.setup.renderer.template
    for index, (context, _) in zip((1, 3), trained_turns(prompt.demonstrations), strict=True):
        options = {"add_generation_prompt": True, "return_dict": False, **prompt.template_variables}
        assert context == render(built.tokenizer, messages[:index], template.needs_parts("user"), **options)


def check_against_markup(built, prompt):
    """The last turn must be what `{% generation %}` marks, apart from the generation prompt and trailing spaces."""
    tokenizer = built.tokenizer
    as_parts = built.setup.renderer.template.needs_parts("user")
    marked = render(tokenizer, PLAIN, as_parts, return_dict=True, return_assistant_tokens_mask=True)
    whole = tokenizer.decode(marked["input_ids"])
    context, reply = (tokenizer.decode(tokens) for tokens in trained_turns(prompt.demonstrations)[-1])
    if not whole.startswith(context):  # the markup trains another start of the turn than the sampler is given
        assert whole.rstrip().endswith(reply[reply.index("REPLY2") :])
        return
    start = len(tokenizer.encode(context, add_special_tokens=False))
    pairs = zip(marked["input_ids"][start:], marked["assistant_masks"][start:], strict=True)
    expected = tokenizer.decode([token for token, is_marked in pairs if is_marked])
    if "<|end|>" in reply and "<eos>" in expected:  # Phi's markup goes on after the token at which sampling stops
        expected = expected.removesuffix("<eos>")
    assert reply.strip() == expected.strip()


@pytest.mark.parametrize("name", TRL_TEMPLATES)
def test_the_mask_covers_each_turn_once_in_the_context_that_the_sampler_gives_it(name):
    tokenizer = byte_tokenizer(TRL_TEMPLATES[name], eos="<eos>")
    built = build_sft(ROWS, tokenizer=tokenizer, bad_rows="drop")
    prompts = {prompt.row_index: prompt for prompt in built.dataset}
    notices = "\n".join(built.notices)
    family = name.removesuffix("_training")
    assert (1 not in prompts) == (family in THINKING_IS_OFF) == ("turns thinking off" in notices)
    assert (2 not in prompts) == (family in WRITES_NO_CALLS) == ("tool call that the model's chat" in notices)

    stop_ids = {tokenizer.eos_token_id, *find_turn_end(DummyChat(tokenizer, {})).token_ids}
    for index, prompt in prompts.items():
        turns = trained_turns(prompt.demonstrations)
        assert turns[0][0] == prompt.tokens
        for (_, reply), words in zip(turns, TRAINED_WORDS[index], strict=True):
            text = tokenizer.decode(reply)
            assert [word for word in WORDS if word in text] == words
            assert stop_ids.isdisjoint(reply[:-1])
            assert reply[-1] in stop_ids or (words == ["double"] and text.endswith(CALL_ENDINGS))
        assert all(demonstration.loss_mask[-1] for demonstration in prompt.demonstrations)

    check_contexts(built, prompts[0], PLAIN)
    if 1 in prompts:
        check_contexts(built, prompts[1], THINKING)
        # Whether the generation prompt or the model opens the thinking, it is opened once and closed once.
        context, reply = trained_turns(prompts[1].demonstrations)[0]
        turn = tokenizer.decode(context + reply).partition("QUESTION1")[2]
        assert turn.count("<think>") == turn.count("</think>") == 1
    if 2 in prompts and built.setup.renderer.template.writes_wrapped_tools:
        check_contexts(built, prompts[2], CALLING)
    if name != family:
        check_against_markup(built, prompts[0])
    else:
        check_short_cut(built)


def check_short_cut(built):
    """The short cut for long conversations must give what rendering every context gives, or else give up."""
    renderer = built.setup.renderer
    writer = ReplyWriter(renderer, built.setup.demonstrations.markers, lambda note: None)
    conversation = (renderer, writer, [*PLAIN, user("QUESTION3"), assistant("REPLY3")], [1, 3, 5])
    expected = transcripts.write_turn_by_turn(*conversation)
    assert transcripts.write_from_windows(*conversation) == (expected[0] if len(expected) == 1 else None)
