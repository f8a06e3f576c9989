"""Takes a conversation's images out of it, so that a template gets only their places."""

from collections.abc import Sequence
from dataclasses import replace

from manylora.chat.conversation import Conversation, Message, image_part, is_image
from manylora.chat.turns import results_in_order
from manylora.images.placeholders import typed_placeholder
from manylora.images.source import ImageSource


def take_images(conversation: Conversation) -> tuple[Conversation, list[ImageSource]]:
    """The conversation with a number in place of each image, and the images by those numbers.

    The numbers are in the order of the prompt, so results that hold images are first put in the
    order of their calls, as a template may do.
    """
    messages = list(conversation.messages)
    holders = [id(message) for message in messages if message.images]
    if not holders:
        return conversation, []
    ordered = results_in_order(messages)
    if holders != [id(message) for message in ordered if message.images]:
        messages = ordered

    sources: list[ImageSource] = []
    numbered = []
    for message in messages:
        if isinstance(message.content, list):
            first = len(sources)
            content = []
            for part in message.content:
                if is_image(part):
                    origin = f"image {len(sources) - first} of {message.origin}"
                    sources.append(part["image"]._replace(origin=origin))
                    part = image_part(len(sources) - 1)
                content.append(part)
            message = replace(message, content=content)
        numbered.append(message)
    return conversation._replace(messages=numbered), sources


def refuse_typed(messages: Sequence[Message], tokens: Sequence[str]) -> None:
    """Refuse a text that holds one of the tokens that stand for images."""
    for message in messages:
        text = message.text
        for token in tokens:
            if token in text:
                raise typed_placeholder(message.origin, token)
