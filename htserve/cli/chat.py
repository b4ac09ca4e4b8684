"""`htserve chat`: a conversation in the terminal."""

import importlib
import re
import sys
from argparse import Namespace
from typing import Any

from htserve.cli.client import Client, Refused
from htserve.errors import UserError

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a reply must not command the terminal
DIM, PLAIN = "\x1b[2m", "\x1b[0m"

Turn = dict[str, str]
Fields = dict[str, Any]  # of every request


def chat(flags: Namespace) -> None:
    client = Client(flags.url, flags.api_key, flags.model)
    fields: Fields = {"model": client.model()} | _thinking(flags.thinking)
    system = [{"role": "system", "content": flags.system}] if flags.system else []
    if flags.message is None and sys.stdin and sys.stdin.isatty():
        _converse(client, fields, system)
        return
    message = "\n\n".join(filter(None, [flags.message, _piped_text()]))
    if not message.strip():
        raise UserError("The message is empty. Give one as an argument or on standard input.")
    _reply(client, fields, [*system, {"role": "user", "content": message}])


def _thinking(is_on: bool | None) -> Fields:
    return {} if is_on is None else {"chat_template_kwargs": {"enable_thinking": is_on}}


def _piped_text() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    try:
        return sys.stdin.buffer.read().decode(errors="replace")
    except OSError:  # nohup leaves an input that cannot be read
        return ""


def _converse(client: Client, fields: Fields, system: list[Turn]) -> None:
    importlib.import_module("readline")  # gives `input` its editing keys and its history
    print(f"Chatting with {fields['model']}. Ctrl-C stops a reply, and Ctrl-D leaves.")
    print("Commands: /clear, /think on, /think off, /system TEXT")
    history: list[Turn] = []
    while True:
        try:
            question = {"role": "user", "content": input("\n> ")}
        except EOFError:
            return print()
        try:
            match question["content"].strip().split(maxsplit=1):
                case ["/clear"]:
                    history = []
                case ["/think", "on" | "off" as word]:
                    fields = fields | _thinking(word == "on")
                case ["/system", *texts]:
                    system = [{"role": "system", "content": text} for text in texts]
                case [_, *_]:
                    history += [question, _reply(client, fields, [*system, *history, question])]
        except KeyboardInterrupt:
            print()
        except Refused as error:
            print(error, file=sys.stderr)


def _reply(client: Client, fields: Fields, messages: list[Turn]) -> Turn:
    """Prints the reply as it comes. Only a terminal is shown the thought, so a pipe gets the answer alone."""
    answer, thinking, finish = "", False, None
    for chunk in client.stream("/v1/chat/completions", fields | {"messages": messages}):
        for choice in chunk["choices"]:
            if (thought := choice["delta"].get("reasoning_content")) and sys.stdout.isatty():
                print(DIM + CONTROL_CHARACTERS.sub("", thought) + PLAIN, end="", flush=True)
                thinking = True
            if text := choice["delta"].get("content"):
                print("\n\n" * thinking + CONTROL_CHARACTERS.sub("", text), end="", flush=True)
                answer, thinking = answer + text, False
            finish = choice.get("finish_reason")
    print()
    if finish == "length":
        print("The reply was cut short: the context is full.", file=sys.stderr)
    return {"role": "assistant", "content": answer}
