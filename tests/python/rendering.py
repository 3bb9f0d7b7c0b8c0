"""Runs the render_chat driver, and compares its replies with an oracle's."""

import json
import subprocess

from jinja2 import TemplateError
from paths import DRIVERS

# ps_status
ARGUMENT, FILE, FORMAT, UNSUPPORTED = 1, 2, 3, 4


def render_all(requests):
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    result = subprocess.run(
        [DRIVERS / "render_chat"], input=lines.encode(), stdout=subprocess.PIPE, check=True
    )
    replies = [json.loads(line) for line in result.stdout.splitlines()]
    assert len(replies) == len(requests)
    return replies


def outcome(render, *arguments, **keywords):
    """The text that the oracle renders, or the exception that it raises."""
    try:
        return render(*arguments, **keywords)
    except Exception as error:
        return error


def agrees(reply, expected):
    if isinstance(expected, str):
        return reply == {"text": expected}
    if "text" in reply or "error" not in reply:
        return False
    if type(expected) is TemplateError:  # from raise_exception
        message = reply["error"].removeprefix("chat template: ")
        return message == str(expected).replace("\n", " ") and reply["code"] == ARGUMENT
    return True
