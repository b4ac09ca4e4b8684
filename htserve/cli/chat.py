"""`htserve chat`: a conversation in the terminal."""

import importlib
import re
import sys
from argparse import Namespace

from htserve.cli.client import Client, Refused
from htserve.errors import UserError

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a reply must not command the terminal
DIM, PLAIN = "\x1b[2m", "\x1b[0m"

Turn = dict[str, str]


def chat(flags: Namespace) -> None:
    client = Client(flags.url, flags.api_key)
    model = client.model()
    if flags.message is None and sys.stdin and sys.stdin.isatty():
        _converse(client, model)
        return
    message = "\n\n".join(filter(None, [flags.message, _piped_text()]))
    if not message.strip():
        raise UserError("The message is empty. Give one as an argument or on standard input.")
    _reply(client, model, [{"role": "user", "content": message}])


def _piped_text() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    try:
        return sys.stdin.buffer.read().decode(errors="replace")
    except OSError:  # nohup leaves an input that cannot be read
        return ""


def _converse(client: Client, model: str) -> None:
    importlib.import_module("readline")  # gives `input` its editing keys and its history
    print(f"Chatting with {model}. Ctrl-C stops a reply, and Ctrl-D leaves.")
    history: list[Turn] = []
    while True:
        try:
            question = {"role": "user", "content": input("\n> ")}
        except EOFError:
            return print()
        try:
            if question["content"].strip():
                history += [question, _reply(client, model, [*history, question])]
        except KeyboardInterrupt:
            print()
        except Refused as error:
            print(error, file=sys.stderr)


def _reply(client: Client, model: str, messages: list[Turn]) -> Turn:
    """Prints the reply as it comes. Only a terminal is shown the thought, so a pipe gets the answer alone."""
    answer, thinking, finish = "", False, None
    for chunk in client.stream("/v1/chat/completions", {"model": model, "messages": messages}):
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
