"""The file that `--chat-template` names. Nearly any text is valid Jinja, so it is tried before it is trusted."""

from pathlib import Path

from htserve.errors import UserError
from htserve.text.template import Template
from htserve.text.values import is_json

_QUESTION = {"role": "user", "content": "probe question"}
_SYSTEM = {"role": "system", "content": "probe rule"}
_PARAMETERS = {"type": "object", "properties": {}, "required": []}
_TOOL = {"type": "function", "function": {"name": "probe", "description": "", "parameters": _PARAMETERS}}


def read_template(path: Path) -> str:
    try:
        source = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"Cannot read the chat template: {error}. Name a Jinja file in UTF-8.") from None
    if is_json(source):
        raise UserError(f"{path} is JSON. Save the text of its chat_template, unescaped, in a file of its own.")
    if not _shows_the_question(Template(source, {"bos_token": "", "eos_token": ""})):
        raise UserError(
            f"The chat template in {path} never shows the user's text. It must be Jinja that reads `messages`, "
            "not a template's name or a text with a placeholder."
        )
    return source


def _shows_the_question(template: Template) -> bool:
    """Some templates insist on a system message, or on tools."""
    try:
        prompt = template.render([_QUESTION])
    except UserError:
        prompt = template.render([_SYSTEM, _QUESTION], [_TOOL])
    return _QUESTION["content"] in prompt.lower()
