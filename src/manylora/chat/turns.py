"""Rules that move, join and divide turns where an API allows what a template does not.

No rule drops a text, a call or a result, and each applies only if the template's probes ask for it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from manylora.chat.conversation import Message, joined, paragraphs
from manylora.chat.template import Template

_INSTRUCTING = ("system", "developer")


def results_in_order(messages: Sequence[Message]) -> list[Message]:
    """Each result follows the turn that holds its call, in the order of that turn's calls.

    A result whose id names no call, or several, keeps its position.
    """
    places: dict[Any, tuple[int, int]] = {}
    keys = []
    turn = 0
    for index, message in enumerate(messages):
        if message.role == "tool":
            keys.append(places.get(message.call_id, (turn, index - turn)))
            continue
        turn = index
        keys.append((turn, 0))
        counts = Counter(call.id for call in message.calls)
        for number, call in enumerate(message.calls, 1):
            if call.id is not None and counts[call.id] == 1:
                places[call.id] = (turn, number)
            else:
                places.pop(call.id, None)
    order = sorted(range(len(messages)), key=keys.__getitem__)
    return [messages[index] for index in order]


def rearranged(messages: list[Message], template: Template, continues: bool) -> list[Message]:
    messages = _without_empty_turns(messages, template, continues)
    for rule in (
        _place_first_instructions,
        _place_late_instructions,
        _join_user_to_result,
        _join_repeated_roles,
        _open_with_user,
        _place_text_of_calls,
        _join_reasoning_to_text,
        _one_call_a_turn,
    ):
        messages = rule(messages, template)
    return messages


def _without_empty_turns(
    messages: list[Message], template: Template, continues: bool
) -> list[Message]:
    """A reply that was cut off in its reasoning comes back with no text. One to continue stays."""
    end = len(messages) - 1 if continues else len(messages)
    kept = [each for each in messages[:end] if each.role != "assistant" or each.text or each.calls]
    kept += messages[end:]
    if not kept or len(kept) == len(messages) or template.takes("user", "empty", "user"):
        return messages
    return kept


def _place_first_instructions(messages: list[Message], template: Template) -> list[Message]:
    """Opening instructions become one message, and the start of the user's if they must."""
    count = _count_opening(messages)
    opening = messages[:count]
    rest = messages[count:]
    if not opening:
        return messages
    if count > 1:
        opening = [joined(opening)]
    if opening[0].role == "developer" and not template.takes("developer", "user"):
        opening = [replace(opening[0], role="system")]
    # Early Mistral templates show the system's message only while the user's is the last.
    if template.takes(opening[0].role, "user", "assistant"):
        return opening + rest
    return _as_user(opening[0], rest[:1]) + rest[1:]


def _place_late_instructions(messages: list[Message], template: Template) -> list[Message]:
    """Late instructions stay where they are, so that earlier turns stay in the prefix cache."""
    count = _count_opening(messages)
    groups = [[message] for message in messages[:count]]
    is_open = False  # the last group is instructions that the user's next message joins
    for message in messages[count:]:
        previous = groups[-1][0].role if groups else ""
        if message.role not in _INSTRUCTING:
            if is_open and message.role == "user":
                groups[-1].append(message)
            else:
                groups.append([message])
            is_open = False
        elif _takes_late(message.role, previous, template):
            groups.append([message])
        elif _takes_late("system", previous, template):
            groups.append([replace(message, role="system")])
        elif previous in ("user", "tool", *_INSTRUCTING):
            # A new turn of the user would make many templates drop the reasoning so far.
            groups[-1].append(message)
        else:
            groups.append([replace(message, role="user")])
            is_open = True
    return [joined(group) for group in groups]


def _takes_late(role: str, previous: str, template: Template) -> bool:
    if previous == "tool":
        return template.takes("system", "user", "call", "tool", role, "assistant", "user")
    return template.takes("system", "user", role, "assistant", role, "user")


def _join_user_to_result(messages: list[Message], template: Template) -> list[Message]:
    groups: list[list[Message]] = []
    for message in messages:
        follows_result = message.role == "user" and groups and groups[-1][0].role == "tool"
        if follows_result and not template.takes("user", "call", "tool", "user"):
            groups[-1].append(message)
        else:
            groups.append([message])
    return [joined(group) for group in groups]


def _join_repeated_roles(messages: list[Message], template: Template) -> list[Message]:
    probes = {"user": ("user", "user"), "assistant": ("user", "assistant", "assistant", "user")}
    result = []
    for role, group in groupby(messages, lambda message: message.role):
        run = list(group)
        if len(run) > 1 and role in probes and not template.takes(*probes[role]):
            run = [joined(run)]
        result += run
    return result


def _open_with_user(messages: list[Message], template: Template) -> list[Message]:
    """A greeting by the assistant, or instructions alone, get an empty turn of the user."""
    count = _count_opening(messages)
    if count == len(messages):
        is_taken = template.takes("system")
    else:
        is_taken = messages[count].role != "assistant" or template.takes("assistant", "user")
    if is_taken:
        return messages
    return [*messages[:count], Message("user", "", origin=messages[0].origin), *messages[count:]]


def _place_text_of_calls(messages: list[Message], template: Template) -> list[Message]:
    """Text that the template would drop beside a call becomes a turn of its own."""
    if not any(message.calls and message.text for message in messages):
        return messages
    answers = [i for i, each in enumerate(messages) if each.role == "assistant" and not each.calls]
    if not template.takes("user", "text and call", "tool", "text and call", "tool"):
        end = len(messages)
    elif not template.takes("user", "text and call", "tool", "assistant", "user"):
        end = max(answers, default=0)  # gpt-oss's drops it once an answer has followed
    else:
        return messages
    if not template.takes("user", "assistant", "call", "tool", "assistant", "user"):
        return list(_one_text_a_round(messages))
    result = []
    for message in messages[:end]:
        if message.calls and message.text:
            result.append(Message("assistant", message.content, origin=message.origin))
            message = replace(message, content="")
        result.append(message)
    return result + messages[end:]


def _one_text_a_round(messages: list[Message]) -> Iterator[Message]:
    """Join the assistant's texts between two turns of the user, where a template takes only one."""
    for _, group in groupby(messages, lambda message: message.role in ("assistant", "tool")):
        run = list(group)
        text = paragraphs(message.text for message in run if message.role == "assistant")
        rest = [replace(each, content="") if each.calls else each for each in run]
        answers = [i for i, each in enumerate(run) if each.role == "assistant" and not each.calls]
        if answers:
            rest[answers[-1]] = replace(run[answers[-1]], content=text)
        elif text:
            yield Message("assistant", text, origin=run[0].origin)
        earlier_answers = set(answers[:-1])
        yield from (each for i, each in enumerate(rest) if i not in earlier_answers)


def _join_reasoning_to_text(messages: list[Message], template: Template) -> list[Message]:
    """gpt-oss's template prints either before a call, in the same channel, and refuses both."""
    result = []
    for message in messages:
        has_all = message.calls and message.text and message.reasoning
        if has_all and not template.takes("user", "thought, text and call", "tool"):
            text = paragraphs([message.reasoning, message.text])
            message = replace(message, content=text, reasoning="")
        result.append(message)
    return result


def _one_call_a_turn(messages: list[Message], template: Template) -> list[Message]:
    if all(len(message.calls) < 2 for message in messages):
        return messages
    if template.takes("user", "calls", "tool", "tool"):
        return messages
    groups: list[list[Message]] = []
    for message in messages:
        if message.role == "tool" and groups:
            groups[-1].append(message)
        else:
            groups.append([message])
    return [each for turn, *results in groups for each in _divided(turn, results)]


def _divided(turn: Message, results: list[Message]) -> Iterator[Message]:
    """Each call with its results. A result without a known id is paired by its position."""
    if len(turn.calls) < 2:
        yield from (turn, *results)
        return
    numbers = {call.id: number for number, call in enumerate(turn.calls) if call.id is not None}
    if len(numbers) < len(turn.calls):
        numbers = {}
    by_call = defaultdict(list)
    for position, result in enumerate(results):
        by_call[numbers.get(result.call_id, min(position, len(turn.calls) - 1))].append(result)
    for number, call in enumerate(turn.calls):
        if number == 0:
            yield replace(turn, calls=[call])
        else:
            yield Message("assistant", "", calls=[call], origin=turn.origin)
        yield from by_call[number]


def _as_user(instructions: Message, following: list[Message]) -> list[Message]:
    message = replace(instructions, role="user")
    if following and following[0].role == "user":
        return [joined([message, *following])]
    return [message, *following]


def _count_opening(messages: list[Message]) -> int:
    later = (index for index, message in enumerate(messages) if message.role not in _INSTRUCTING)
    return next(later, len(messages))
