"""OpenAI's Responses: the reply, whole or as events."""

import itertools
from collections.abc import Callable
from typing import Any

from htserve.server.errors import ApiError
from htserve.server.protocols.custom_tools import custom_input
from htserve.server.protocols.responses_input import Callee, Item
from htserve.server.reply import Block, Delta, Reply
from htserve.server.wire import event

TEXT_TYPES = {"text": "output_text", "reasoning": "reasoning_text"}


class ResponseWriter:
    def __init__(
        self,
        reply: Reply,
        head: dict[str, Any],
        callees: dict[str, Callee],
        keep: Callable[[str, list[Item]], None],
        *,
        summarizes: bool,
    ) -> None:
        """`keep` is given the response's id and its output, once that is whole."""
        self._reply, self._choice, self._callees, self._keep = reply, reply.choices[0], callees, keep
        self._head = {"id": f"resp_{reply.id}", "object": "response", "created_at": reply.created, **head}
        self._numbers = itertools.count()
        self._summarizes = summarizes  # a thought is given again as its summary, the only part that many clients show
        self._open: Block | None = None

    def whole(self) -> dict[str, Any]:
        reply, cut = self._reply, self._choice.finish == "length"
        output = [self._item(block) for block in self._choice.blocks]
        self._keep(self._head["id"], output)
        return self._response("incomplete" if cut else "completed") | {
            "output": output,
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "usage": {
                "input_tokens": reply.n_prompt,
                "input_tokens_details": {"cached_tokens": reply.n_cached, "cache_write_tokens": 0},
                "output_tokens": reply.n_generated,
                "output_tokens_details": {"reasoning_tokens": self._choice.n_reasoning},
                "total_tokens": reply.n_prompt + reply.n_generated,
            },
        }

    def begin(self) -> bytes:
        return self._event("created", response=self._response("in_progress")) + self.pulse()

    def pulse(self) -> bytes:
        """A real event, since comments do not reset Codex's idle timer."""
        return self._event("in_progress", response=self._response("in_progress"))

    def step(self, delta: Delta) -> bytes:
        events = b""
        for block, text in delta.pieces:
            if block is not self._open:
                events += self._close_item() + self._open_item(block)
            if block.kind != "call":
                events += self._text_event("delta", block, delta=text)
                events += self._summary_event("text.delta", block, delta=text)
            elif text and not self._callee(block).custom:
                events += self._item_event("function_call_arguments.delta", block, delta=text)
        return events

    def end(self) -> bytes:
        response = self.whole()
        return self._close_item() + self._event(response["status"], response=response)

    def fail(self, error: ApiError) -> bytes:
        cause = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        return self._event("failed", response=self._response("failed") | {"error": cause})

    # Events

    def _open_item(self, block: Block) -> bytes:
        self._open = block
        events = self._event("output_item.added", output_index=block.index, item=self._item(block, empty=True))
        if block.kind != "call":
            events += self._item_event("content_part.added", block, content_index=0, part=_part(block, ""))
            events += self._summary_event("part.added", block, part=_summary(""))
        return events

    def _close_item(self) -> bytes:
        if (block := self._open) is None:
            return b""
        item = self._item(block)
        if block.kind != "call":
            events = self._text_event("done", block, text=block.text)
            events += self._item_event("content_part.done", block, content_index=0, part=item["content"][0])
            events += self._summary_event("text.done", block, text=block.text)
            events += self._summary_event("part.done", block, part=_summary(block.text))
        elif self._callee(block).custom:
            events = self._item_event("custom_tool_call_input.delta", block, delta=item["input"])
            events += self._item_event("custom_tool_call_input.done", block, input=item["input"])
        else:
            events = self._item_event("function_call_arguments.done", block, name=item["name"], arguments=block.text)
        return events + self._event("output_item.done", output_index=block.index, item=item)

    def _text_event(self, stage: str, block: Block, **fields: object) -> bytes:
        fields |= {"logprobs": []} if block.kind == "text" else {}
        return self._item_event(f"{TEXT_TYPES[block.kind]}.{stage}", block, content_index=0, **fields)

    def _summary_event(self, kind: str, block: Block, /, **fields: object) -> bytes:
        if block.kind != "reasoning" or not self._summarizes:
            return b""
        return self._item_event(f"reasoning_summary_{kind}", block, summary_index=0, **fields)

    def _item_event(self, kind: str, block: Block, /, **fields: object) -> bytes:
        return self._event(kind, item_id=_item_id(block), output_index=block.index, **fields)

    def _event(self, kind: str, /, **fields: object) -> bytes:
        name = f"response.{kind}"
        return event({"type": name, "sequence_number": next(self._numbers), **fields}, name)

    # Objects

    def _response(self, status: str) -> dict[str, Any]:
        return self._head | {"status": status, "output": [], "error": None, "incomplete_details": None, "usage": None}

    def _item(self, block: Block, *, empty: bool = False) -> dict[str, Any]:
        cut = self._choice.finish == "length" and block is self._choice.blocks[-1]
        status = "in_progress" if empty else "incomplete" if cut else "completed"
        item: dict[str, Any] = {"id": _item_id(block), "status": status}
        if block.kind != "call":
            item |= {"content": [] if empty else [_part(block, block.text)]}
            if block.kind == "text":
                return item | {"type": "message", "role": "assistant"}
            summary = [_summary(block.text)] if self._summarizes and not empty else []
            return item | {"type": "reasoning", "summary": summary}
        callee, arguments = self._callee(block), "" if empty else block.text
        item |= {"call_id": f"call_{block.id}", "name": callee.name}
        item |= {"namespace": callee.namespace} if callee.namespace else {}
        if callee.custom:
            return item | {"type": "custom_tool_call", "input": custom_input(arguments)}
        return item | {"type": "function_call", "arguments": arguments}

    def _callee(self, block: Block) -> Callee:
        return self._callees.get(block.name) or Callee(block.name)


def _item_id(block: Block) -> str:
    return {"text": "msg_", "reasoning": "rs_", "call": "fc_"}[block.kind] + block.id


def _part(block: Block, text: str) -> dict[str, Any]:
    return {"type": TEXT_TYPES[block.kind], "text": text} | ({"annotations": []} if block.kind == "text" else {})


def _summary(text: str) -> dict[str, Any]:
    return {"type": "summary_text", "text": text}
