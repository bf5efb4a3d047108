"""Published conversation schemas, rendered with published chat templates."""

import json
import re
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path

import pandas
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
from transformers.utils.chat_template_utils import render_jinja_template

import lmppl
from lmppl.tokenization.chat import with_fixed_date

QUESTION, ANSWER = "What is the capital of France?", "The capital of France is Paris."


def create_turn(role, content, **fields):
    return {"role": role, "content": content, **fields}


def split_into_parts(text):
    return [{"type": "text", "text": text[:5]}, {"type": "text", "text": text[5:]}]


USER_TURN, ASSISTANT_TURN = create_turn("user", QUESTION), create_turn("assistant", ANSWER)
AFTER_PROMPT = {"column": "chosen", "context_column": "prompt"}
SCHEMAS = {
    "messages": ({"messages": [USER_TURN, ASSISTANT_TURN]}, {}),
    "sharegpt": (
        {
            "id": "c_1",
            "conversations": [{"from": "human", "value": QUESTION}, {"from": "gpt", "value": ANSWER}],
        },
        {},
    ),
    "role aliases": ({"conversation": [create_turn("User", QUESTION), create_turn("MODEL", ANSWER)]}, {}),
    "parts": (
        {
            "messages": [
                create_turn("user", split_into_parts(QUESTION)),
                create_turn("assistant", split_into_parts(ANSWER)),
            ]
        },
        {},
    ),
    "in a cell": ({"messages": json.dumps([USER_TURN, ASSISTANT_TURN])}, {}),
    "bare": ([USER_TURN, ASSISTANT_TURN], {}),
    "text prompt": ({"prompt": QUESTION, "chosen": [ASSISTANT_TURN]}, AFTER_PROMPT),
    "text answer": ({"prompt": [USER_TURN], "chosen": ANSWER}, AFTER_PROMPT),
    "both lists": ({"prompt": [USER_TURN], "chosen": [ASSISTANT_TURN]}, AFTER_PROMPT),
    "prompt repeated": ({"prompt": QUESTION, "chosen": [USER_TURN, ASSISTANT_TURN]}, AFTER_PROMPT),
}

CALL = {"type": "function", "id": "abcdefghi", "function": {"name": "tide", "arguments": {"port": "Hull"}}}
SCHEMA = {
    "type": "object",
    "properties": {"port": {"type": "string", "description": "p"}},
    "required": ["port"],
}
TOOLS = [
    {"type": "function", "function": {"name": "tide", "description": "Tide height", "parameters": SCHEMA}}
]
TOOL_CHAT = [
    create_turn("user", "Tide at Hull?"),
    create_turn("assistant", "", tool_calls=[CALL]),
    create_turn("tool", "gauge reading of 4 m", name="tide", tool_call_id="abcdefghi"),
    create_turn("assistant", "Four metres."),
]
CHAT = [
    create_turn("user", "Say yes."),
    create_turn("assistant", "yes"),
    create_turn("user", "Again"),
    create_turn("assistant", "Yes, indeed."),
]
WITH_TOOLS = (
    "deepseekv3 gemma4 gptoss lfm2_v2 llama3_1 llama3_2 mistral_7b_v0_3 mistral_nemo qwen2_5 qwen3_coder"
)
WITHOUT_TOOLS = (
    "cohere deepseek_r1_distill gemma gemma3 llama3 mistral olmo3_think phi4 qwen2 smollm2 smollm3 tinyllama"
)


def read_template(name):
    return (Path(find_spec("trl").origin).parent / "chat_templates" / f"{name}.jinja").read_text("utf-8")


@cache
def create_chat_tokenizer(name):
    """Create a tokenizer that has the template's special tokens, like the real model's."""
    tokenizer = tiny.create_tokenizer(chat_template=read_template(name), bos_token="<s>")
    markers = re.findall(r"<[^<>\s{}'\"]+>|\[/?[A-Z_]+\]", read_template(name))
    tokenizer.add_special_tokens({"extra_special_tokens": sorted(set(markers))})
    return tiny.Spy(tokenizer).tokenizer


def create_spy(name):
    return tiny.Spy(create_chat_tokenizer(name))


def get_model_inputs(template, data, **settings):
    scorer = create_spy(template)
    lmppl.evaluate(scorer, data, **settings)
    return scorer.seen


def get_scored_text(scorer, data, **settings):
    return "".join(row["text"] for row in lmppl.evaluate(scorer, data, per="token", **settings).rows)


def test_a_real_chat_model_scores_the_answer():
    result = lmppl.evaluate("HuggingFaceTB/SmolLM2-135M-Instruct", [SCHEMAS["messages"][0]], device="cpu")
    assert result.log_likelihood == pytest.approx(-1.4909, abs=1e-3)


@pytest.mark.parametrize("name", SCHEMAS)
def test_every_schema_gives_the_same_inputs_and_targets(saved, name):
    record, settings = SCHEMAS[name]
    expected = get_model_inputs("smollm2", [SCHEMAS["messages"][0]])
    assert get_model_inputs("smollm2", saved("a.jsonl", json.dumps(record)), **settings) == expected


@pytest.mark.parametrize(
    ("name", "record"),
    [(name, {"messages": CHAT}) for name in f"{WITH_TOOLS} {WITHOUT_TOOLS}".split()]
    + [(name, {"messages": TOOL_CHAT[:n], "tools": TOOLS}) for name in WITH_TOOLS.split() for n in (2, 4)],
)
def test_the_scored_spans_are_trls_assistant_masks(name, record):
    """Compare with TRL's annotated copy of each template, whose masks also include the newline after a turn."""
    (text,), (spans,) = render_jinja_template(
        [record["messages"]],
        tools=record.get("tools"),
        chat_template=with_fixed_date(read_template(f"{name}_training")),
        return_assistant_tokens_mask=True,
        bos_token="<s>",
        eos_token="<|endoftext|>",
    )
    assert "".join(get_scored_text(create_spy(name), [record]).split()) == "".join(
        "".join(text[a:b] for a, b in spans).split()
    )


def test_tools_reach_the_template_in_any_schema(tmp_path):
    get_inputs = partial(get_model_inputs, "qwen2_5")
    record = {"messages": TOOL_CHAT, "tools": TOOLS}
    assert len(get_inputs([record])[0][0]) > len(get_inputs([{"messages": TOOL_CHAT}])[0][0]) + 50
    openai = [*TOOL_CHAT]
    openai[1] = create_turn(
        "assistant", None, tool_calls=[CALL | {"function": {"name": "tide", "arguments": '{"port": "Hull"}'}}]
    )
    values = ["Tide at Hull?", json.dumps(CALL["function"]), "gauge reading of 4 m", "Four metres."]
    sharegpt = [
        {"from": r, "value": v}
        for r, v in zip(["human", "function_call", "observation", "gpt"], values, strict=True)
    ]
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "a.parquet")
    others = [[{"messages": messages, "tools": json.dumps(TOOLS)}] for messages in (openai, sharegpt)]
    assert all(get_inputs(other) == get_inputs([record]) for other in [*others, tmp_path / "a.parquet"])
    assert get_scored_text(
        create_spy("qwen2_5"), pandas.read_parquet(tmp_path / "a.parquet")[["messages"]]
    ) == get_scored_text(create_spy("qwen2_5"), [record])


def test_a_turn_of_weight_0_or_in_the_context_is_read_and_not_scored():
    weighted = [CHAT[0], CHAT[1] | {"weight": 0}, CHAT[2], CHAT[3] | {"weight": 1}]
    for data, settings in [
        ({"messages": weighted}, {}),
        ({"prompt": CHAT[:3], "chosen": CHAT[3:]}, AFTER_PROMPT),
    ]:
        reference, scorer = create_spy("smollm2"), create_spy("smollm2")
        get_scored_text(reference, [CHAT])
        assert (get_scored_text(scorer, [data], **settings), scorer.seen[0][0]) == (
            "Yes, indeed.<|im_end|>",
            reference.seen[0][0],
        )


def test_a_template_that_needs_parts_gets_them():
    assert get_scored_text(create_spy("idefics3"), [CHAT[:2]]) == " yes<end_of_utterance>"


@pytest.mark.parametrize(
    ("name", "record", "message"),
    [
        ("smollm2", [USER_TURN, create_turn("narrator", "Hm.")], "the role 'narrator' is unknown"),
        ("smollm2", [USER_TURN, {"role": "assistant", "text": "Hm."}], "needs a role and a content"),
        ("smollm2", [create_turn("user", [{"type": "image", "url": "a"}]), ASSISTANT_TURN], "type 'image'"),
        ("smollm2", [USER_TURN, ASSISTANT_TURN | {"weight": 0.5}], "the weight 0.5"),
        ("smollm2", {"prompt": QUESTION, "messages": [ASSISTANT_TURN]}, "--context-column prompt"),
        ("smollm2", {"system": "No.", "messages": [create_turn("system", "Yes."), *CHAT]}, "system differs"),
        ("smollm2", {"reasoning": "Hm.", "messages": CHAT}, "reasoning is outside the conversation"),
        ("smollm2", {"tools": ["tide"], "messages": CHAT}, "tools must be a list of JSON schemas"),
        ("smollm2", {"chat_template_kwargs": {"tokenize": True}, "messages": CHAT}, "'tokenize'"),
        (
            "smollm3",
            [USER_TURN, ASSISTANT_TURN | {"reasoning_content": "Hm."}],
            "drops the reasoning of turn 2",
        ),
        ("olmo3_think", [USER_TURN, ASSISTANT_TURN | {"thinking": "Paris"}], "drops the reasoning of turn 2"),
        ("smollm2", [CHAT[0], CHAT[1] | {"reasoning": "Hm."}, *CHAT[2:]], "drops the reasoning of turn 2"),
        ("smollm2", TOOL_CHAT[:2], "drops the tool call of turn 2"),
        ("phi4", TOOL_CHAT, "drops turn 3, of the role tool"),
        (
            "gemma",
            [create_turn("system", "Be brief."), USER_TURN, ASSISTANT_TURN],
            "System role not supported",
        ),
        (
            "deepseek_r1_distill",
            [USER_TURN, create_turn("assistant", "<think>Hm.</think>Paris.")],
            "alters turn 2",
        ),
    ],
)
def test_a_lossy_conversation_is_a_bad_record(name, record, message):
    data = [{"messages": CHAT}, record if isinstance(record, dict) else {"messages": record}]
    with pytest.raises(lmppl.InputError, match=f"item 2: .*{message}.*--skip-bad"):
        get_scored_text(create_spy(name), data)
    assert get_scored_text(create_spy(name), data, skip_bad=True) == get_scored_text(
        create_spy(name), data[:1]
    )


BRIEF_CHAT = [create_turn("system", "Be brief."), USER_TURN, ASSISTANT_TURN]


@pytest.mark.parametrize(
    ("record", "settings"),
    [
        (SCHEMAS["sharegpt"][0] | {"system": "Be brief."}, {}),
        ({"system": "Be brief.", "messages": BRIEF_CHAT[1:]}, {}),
        ({"System_Prompt": split_into_parts("Be brief."), "Messages": BRIEF_CHAT[1:]}, {}),
        ({"system": "Be brief.", "messages": BRIEF_CHAT}, {}),
        (
            {"system": None, "messages": [{"Role": m["role"], "Content": m["content"]} for m in BRIEF_CHAT]},
            {},
        ),
        (
            {"chat": {"system": "Be brief.", "turns": BRIEF_CHAT[1:]}, "system": "No."},
            {"column": "chat.turns"},
        ),
        ({"chat": {"turns": BRIEF_CHAT[1:]}, "system": "Be brief."}, {"column": "chat.turns"}),
        (SCHEMAS["both lists"][0] | {"system": "Be brief."}, AFTER_PROMPT),
    ],
)
def test_a_system_field_is_the_first_message(tmp_path, record, settings):
    pq.write_table(pa.Table.from_pylist([record] * 2), tmp_path / "a.parquet")
    expected = get_model_inputs("smollm2", [BRIEF_CHAT] * 2)
    assert get_model_inputs("smollm2", [record] * 2, **settings) == expected
    assert get_model_inputs("smollm2", tmp_path / "a.parquet", **settings) == expected


def test_nested_tools_and_legacy_functions_reach_the_template():
    expected = get_model_inputs("qwen2_5", [{"messages": TOOL_CHAT, "tools": TOOLS}])
    for fields in ({"Tools": TOOLS}, {"functions": [TOOLS[0]["function"]]}):
        record = {"body": {"messages": TOOL_CHAT, **fields}}
        assert get_model_inputs("qwen2_5", [record], column="body.messages") == expected


@pytest.mark.parametrize("flag", [{"Weight": 0}, {"train": False}, {"step_loss_mask": 0}, {"masked": True}])
def test_any_trainers_flag_excludes_a_turn(flag):
    messages = [CHAT[0], CHAT[1] | flag, CHAT[2], CHAT[3] | {"masked": False, "train": True}]
    assert get_scored_text(create_spy("smollm2"), [messages]) == "Yes, indeed.<|im_end|>"


def test_template_variables_reach_the_template_and_the_signature():
    template = "{{ style }}{% for m in messages %}{{ m.content }}<|endoftext|>{% endfor %}"
    scorer = tiny.Spy(tiny.create_tokenizer(chat_template=template))
    styled, plain = (
        lmppl.evaluate(scorer, [{"messages": CHAT, "chat_template_kwargs": {"style": style}}])
        for style in ("Terse. ", None)
    )
    assert tiny.create_tokenizer().decode(scorer.seen[0][0]).startswith("Terse. Say yes.")
    assert styled.signature != plain.signature


REASONING = "Add them up."


@pytest.mark.parametrize("template", ["qwen3", "qwen3_5_think", "gptoss", "glm4moe"])
@pytest.mark.parametrize("field", ["reasoning_content", "thinking", "Reasoning"])
def test_reasoning_is_scored_and_its_markup_has_no_bytes(template, field):
    result = lmppl.evaluate(
        create_spy(template), [[USER_TURN, ASSISTANT_TURN | {field: REASONING}]], per="token"
    )
    scored_text = "".join(row["text"] for row in result.rows)
    assert REASONING in scored_text and ANSWER in scored_text
    assert (result.bytes, result.words) == (len(REASONING + ANSWER), len(f"{REASONING} {ANSWER}".split()))


def test_reasoning_before_a_later_answer_is_omitted():
    messages = [TOOL_CHAT[0], TOOL_CHAT[1] | {"reasoning_content": REASONING}, *TOOL_CHAT[2:], *CHAT[2:]]
    assert get_model_inputs("qwen3", [messages]) == get_model_inputs("qwen3", [[*TOOL_CHAT, *CHAT[2:]]])


def test_a_reasoning_block_in_the_content_counts_as_written():
    content = f"<think>\n{REASONING}\n</think>\n\n{ANSWER}"
    for template in ("qwen3", "smollm2"):
        result = lmppl.evaluate(create_spy(template), [[USER_TURN, create_turn("assistant", content)]])
        assert result.bytes == len(content)


@pytest.mark.parametrize("template", WITH_TOOLS.split())
def test_only_the_names_and_values_of_a_tool_call_have_bytes(template):
    result = lmppl.evaluate(create_spy(template), [{"messages": TOOL_CHAT, "tools": TOOLS}])
    assert result.bytes == len("".join(["tide", "port", "Hull", "Four metres."]))
