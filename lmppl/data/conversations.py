"""Normalization of published conversation schemas to the message format of chat templates."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from lmppl.data.companions import find_companions, is_blank, normalize_name
from lmppl.data.documents import BadValueError, Message, validate_text
from lmppl.data.field_paths import FieldPath

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_SYSTEM_FIELDS = ("system", "system_prompt", "system_message")
COMPANION_FIELDS = (
    "tools",
    "functions",
    "prompt",
    "chat_template_kwargs",
    *_SYSTEM_FIELDS,
    *REASONING_FIELDS,
)
# The keys by which trainers exclude a turn from the loss. For `masked` true excludes it, and for the others 0.
_WEIGHT_KEYS = ("weight", "train", "training", "loss", "loss_mask", "step_loss_mask", "masked")
_MESSAGE_KEYS = {
    normalize_name(key): key
    for keys in (
        ("role", "from", "content", "value", "name", "tool_calls", "function_call", "tool_call_id"),
        REASONING_FIELDS,
        _WEIGHT_KEYS,
    )
    for key in keys
}
# Parameters of `apply_chat_template` that are not template variables, or that lmppl sets.
_RESERVED_VARIABLES = frozenset(
    ("conversation", "messages", "tools", "chat_template", "add_generation_prompt", "continue_final_message")
) | {"tokenize", "return_dict", "return_tensors", "return_assistant_tokens_mask"}
_ROLE_ALIASES = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai", "bing", "bard", "function_call"),
    "tool": ("tool", "function", "ipython", "observation", "function_response", "tool_response"),
}
_ROLE_BY_ALIAS = {alias: role for role, aliases in _ROLE_ALIASES.items() for alias in aliases}


def is_conversation(value: Any) -> bool:
    """Return True for a non-empty list of mappings, or an object array of them, as in a data frame."""
    is_list = isinstance(value, list | tuple) or getattr(value, "dtype", None) == object  # noqa: E721
    return is_list and len(value) > 0 and isinstance(value[0], Mapping)


def is_scored(message: Message) -> bool:
    return message["role"] == "assistant" and message.get("weight") != 0


def get_reasoning(message: Message) -> str:
    return next((message[key] for key in REASONING_FIELDS if not is_blank(message.get(key))), "")


def find_conversation_companions(record: Mapping[str, Any], path: FieldPath) -> dict[str, Any]:
    return find_companions(record, path, COMPANION_FIELDS) if record else {}


def read_conversation(value: Any, companions: Mapping[str, Any], context: Any) -> list[Message]:
    """Return any system prompt, the messages of `context`, then those of `value`. A string is a single turn."""
    messages = _parse_messages(value, "assistant")
    if context is not None:
        context_messages = [{**message, "weight": 0} for message in _parse_messages(context, "user")]
        # A preference dataset can have the prompt both as a field and at the start of each conversation.
        start = int(messages[0]["role"] == "system" != context_messages[0]["role"])
        if _get_turns(messages[start : start + len(context_messages)]) == _get_turns(context_messages):
            messages[start : start + len(context_messages)] = context_messages
        else:
            messages = context_messages + messages
    elif messages[0]["role"] == "assistant" and "prompt" in companions:
        raise BadValueError("the conversation begins with the answer. Add --context-column prompt.")
    for name in _SYSTEM_FIELDS:
        if system := _parse_content(companions.get(name)):
            if messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": system})
            elif system.strip() not in messages[0]["content"]:
                raise BadValueError(
                    f"the field {name} differs from the conversation's system message. Remove one of them."
                )
    for name in REASONING_FIELDS:
        if isinstance(reasoning := companions.get(name), str) and not any(
            reasoning.strip() in text for m in messages for text in (m["content"], get_reasoning(m))
        ):
            raise BadValueError(
                f"the field {name} is outside the conversation. To score it, move it to an assistant turn's "
                "reasoning_content; otherwise rename it."
            )
    return messages


def read_tools(companions: Mapping[str, Any]) -> list[Any] | None:
    """Return the tool definitions. OpenAI's former `functions` field lists them without the wrapper object."""
    tools: list[Any] = []
    for name in ("tools", "functions"):
        value = companions.get(name, [])
        value = parse_json(value, name) if isinstance(value, str) else value
        if is_conversation(value):  # any list of objects
            tools += list(value) if name == "tools" else ({"type": "function", "function": f} for f in value)
        elif value is not None and _is_nonempty(value):
            raise BadValueError(
                f"{name} must be a list of JSON schemas, not {str(value)[:40]}. Fix or rename it."
            )
    return tools or None


def read_template_variables(companions: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return `chat_template_kwargs`, which TRL and vLLM pass to the chat template."""
    value = companions.get("chat_template_kwargs", {})
    value = parse_json(value, "chat_template_kwargs") if isinstance(value, str) else value
    if not isinstance(value, Mapping):
        raise BadValueError(
            f"chat_template_kwargs must be an object, not {str(value)[:40]}. Fix or remove it."
        )
    variables = {str(name): item for name, item in value.items() if item is not None}
    if reserved := variables.keys() & _RESERVED_VARIABLES:
        raise BadValueError(
            f"chat_template_kwargs has {min(reserved)!r}, which is not a variable. Remove it."
        )
    return variables or None


def parse_json(text: str, description: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise BadValueError(f"{description} is invalid JSON: {text[:40]!r}. Fix or remove it.") from None


def _get_turns(messages: Sequence[Message]) -> list[tuple[str, str]]:
    return [(message["role"], message["content"]) for message in messages]


def _parse_messages(value: Any, role: str) -> list[Message]:
    return (
        list(map(_parse_message, value))
        if is_conversation(value)
        else [{"role": role, "content": validate_text(value)}]
    )


def _parse_message(raw_message: Any) -> Message:
    items = raw_message.items() if isinstance(raw_message, Mapping) else ()
    fields: list[tuple[Any, Any]] = [
        (_MESSAGE_KEYS.get(normalize_name(key), key), value) for key, value in items
    ]
    # Parquet and Arrow fill each message with None for the keys of the other messages.
    message = {key: value for key, value in fields if value is not None}
    raw_role = message.pop("role" if "role" in message else "from", None)
    if raw_role is None or not dict(fields).keys() & {"content", "value", "tool_calls", "function_call"}:
        raise BadValueError(
            "each message of a conversation needs a role and a content, or a from and a value."
        )
    if (role := _ROLE_BY_ALIAS.get(str(raw_role).strip().lower())) is None:
        raise BadValueError(
            f"the role {str(raw_role)[:40]!r} is unknown. Use one of {', '.join(_ROLE_ALIASES)}."
        )
    for key in _WEIGHT_KEYS:
        if message.get(key, 1) not in (0, 1):
            raise BadValueError(
                f"a turn has the {key} {str(message[key])[:40]}. Use a weight of 1 to score it, or 0 for context."
            )
    is_excluded = any(message[key] == (key == "masked") for key in _WEIGHT_KEYS if key in message)
    if is_excluded and message.get("weight") != 0:
        message["weight"] = 0
    for key in REASONING_FIELDS:
        if not is_blank(reasoning := message.get(key)):
            if not isinstance(reasoning, str):
                raise BadValueError(
                    f"a turn has the {key} {str(reasoning)[:40]}, which is not text. Remove it."
                )
            validate_text(reasoning)
    if "train_detail" in message:
        raise BadValueError(
            "a turn has train_detail, which masks part of it. Give input_ids and labels instead."
        )
    content = _parse_content(message.pop("content" if "content" in message else "value", None))
    calls = message.pop("tool_calls", message.pop("function_call", []))
    if raw_role == "function_call":  # in ShareGPT, a tool call is a separate turn
        content, calls = "", content
    calls = parse_json(calls, "a tool call") if isinstance(calls, str) else calls
    if calls := [
        _parse_tool_call(call)
        for call in (calls if is_conversation(calls) else [calls])
        if _is_nonempty(call)
    ]:
        message["tool_calls"] = calls
    return {"role": role, "content": content, **message}


def _is_nonempty(value: Any) -> bool:
    return not hasattr(value, "__len__") or len(value) > 0


def _parse_content(content: Any) -> str:
    if isinstance(content, Mapping):  # the result of a tool
        return json.dumps(content, ensure_ascii=False, default=str)
    if not is_conversation(content):  # not a list of content parts
        return validate_text(content) if _is_nonempty(content) else ""
    for part in content:
        part_type = part.get("type", "text") if isinstance(part, Mapping) else type(part).__name__
        if part_type not in ("text", "input_text", "output_text") or "text" not in part:
            raise BadValueError(
                f"a message has a part of type {str(part_type)[:40]!r}. Only text can be scored."
            )
    return "".join(validate_text(part["text"]) for part in content)


def _parse_tool_call(call: Any) -> dict[str, Any]:
    """Parse the arguments into an object. OpenAI's format has a JSON string, which a template would quote."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise BadValueError("a tool call needs the name of its function.")
    arguments = function.get("arguments")
    if isinstance(arguments, str):
        arguments = parse_json(arguments or "{}", "the arguments of a tool call")
    id_field = {"id": call["id"]} if call.get("id") is not None else {}
    return {
        "type": "function",
        **id_field,
        "function": {"name": function["name"], "arguments": arguments or {}},
    }
