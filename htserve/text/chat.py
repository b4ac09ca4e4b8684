"""From a conversation to the prompt that the model reads."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from htserve.checkpoint import Checkpoint
from htserve.errors import UserError
from htserve.messages import Constraint, Image
from htserve.text.album import Album
from htserve.text.constraints import Constrainer
from htserve.text.conversation import Conversation, OutputFormat
from htserve.text.detokenizer import Detokenizer
from htserve.text.dialects import Dialect
from htserve.text.quoting import well_formed
from htserve.text.rendering import Renderer
from htserve.text.reply import ReplyFormat, ReplyParser
from htserve.text.template import TEMPLATE_KEY, TOOLS_TEMPLATE_KEY
from htserve.text.thoughts import Thought
from htserve.text.tokenizer import Tokenizer
from htserve.text.traits import Traits

RESERVED_KWARGS = frozenset({"messages", "tools", "add_generation_prompt", "bos_token", "eos_token"})
_MAX_CHARACTER_BYTES = 4


@dataclass(frozen=True)
class ThinkingBudget:
    n_tokens: int
    closing: list[int]  # the tokens that end the thought and lead to the answer
    constraint: Constraint | None  # binds the answer after them
    _thought: Thought
    _tokenizer: Tokenizer

    def spent_at(self, reply: Sequence[int], n_checked: int) -> int | None:
        """Where to close the thought, if the tokens of `reply` beyond the first `n_checked` take it over the budget.

        That is at the budget, or just after it if that would split a character or the thought's opener.
        """
        last = max(self.n_tokens, len(self._thought.tags.opener)) + _MAX_CHARACTER_BYTES - 1
        for length in range(max(self.n_tokens, n_checked), min(len(reply), last + 1)):
            text = self._tokenizer.decode(reply[:length])
            if self._thought.is_going_on(text) and (length == last or not text.endswith("\ufffd")):
                return length
        return None


@dataclass(frozen=True)
class Prompt:
    """Each choice of a reply is read by its own pair: `parser.feed(detokenizer.feed(tokens))`."""

    tokens: list[int]
    branch_points: list[int]
    constraint: Constraint | None
    budget: ThinkingBudget | None
    images: list[Image]
    _tokenizer: Tokenizer
    _reply: ReplyFormat

    def detokenizer(self, stop: Sequence[str] = ()) -> Detokenizer:
        """It keeps the control tokens that the parser needs, and looks for `stop` only outside the thought."""
        thought, dialect, markers = self._reply.thought, self._reply.dialect, self._tokenizer.vocabulary.markers
        needed = [*(dialect.markers if dialect else ()), *(thought.tags.markers if thought else ())]
        shown = [markers[text] for text in needed if text in markers]
        return Detokenizer(self._tokenizer, stop, shown=shown, thought=thought)

    def parser(self) -> ReplyParser:
        return ReplyParser(self._reply)


class Chat:
    """Safe to share between threads."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, template: str | None = None) -> None:
        """`template` is Jinja source to use in place of the file's. One that does not compile raises `UserError`.

        A file without a usable template is accepted, and `prepare` then says that only text completions work.
        """
        tools_source = checkpoint.metadata.string(TOOLS_TEMPLATE_KEY, "") if template is None else ""
        source = checkpoint.metadata.string(TEMPLATE_KEY, tools_source) if template is None else template
        named = {"bos_token": tokenizer.bos, "eos_token": tokenizer.eos}
        token_names = {name: "" if token is None else tokenizer.decode([token]) for name, token in named.items()}
        self.source, self._tokenizer = source, tokenizer
        self._plain = Renderer(source, token_names)
        self._with_tools = self._plain if tools_source in ("", source) else Renderer(tools_source, token_names)
        self._traits = self._with_tools.traits  # which say how calls are written
        self._constrainer = Constrainer(tokenizer)
        self._lack = "" if source else "no chat template"  # why chats are refused, if they are
        if source and template is None and self._plain.traits.ignores_user:
            self._lack = f"a chat template, {source[:40]!r}, that never shows the user's text"

    @property
    def traits(self) -> Traits:
        return self._traits

    def prepare(self, conversation: Conversation, limit: int | None = None, album: Album | None = None) -> Prompt:
        """Blocks, so call it off the event loop.

        Raises `PromptTooLong` beyond `limit` tokens, and `UserError` for what the template or the grammar cannot do:
        tools without a way to call them, a choice of a tool that is not offered, a schema that cannot be enforced.
        A billing header that opens the system prompt is dropped here, so protocols pass it on as it came.
        """
        self._check(conversation)
        rendered = (self._with_tools if conversation.offered else self._plain).render(conversation)
        album = album or Album()
        places = [len(album.marked_up(rendered.text[:place])) for place in rendered.branch_places]
        tokens, branch_points = self._tokenizer.encode_quoted(album.marked_up(rendered.text), places, limit=limit)
        if not tokens:
            raise UserError("the chat template made an empty prompt of this conversation")

        choice, thought = conversation.tool_choice, rendered.thought
        dialect = self._traits.dialect if conversation.tools else None
        constraint = self._constraint(conversation, dialect, thought)
        if constraint and rendered.is_answer_begun:
            raise UserError("a reply that is already begun cannot be constrained; remove the last assistant message")
        budget = None
        if thought and conversation.thinking_budget is not None:
            closing = self._tokenizer.encode(thought.tags.closing, add_bos=False)
            after = self._constraint(conversation, dialect, None)
            budget = ThinkingBudget(conversation.thinking_budget, closing, after, thought, self._tokenizer)
        is_begun = rendered.is_answer_begun or (thought and thought.is_begun)
        reply = ReplyFormat(
            thought=thought,
            dialect=dialect if conversation.offered or not constraint else None,
            schemas={tool.name: tool.parameters for tool in conversation.tools if choice.allows(tool.name)},
            offered_only=constraint is not None,
            max_calls=0 if choice.mode == "none" else None if choice.parallel else 1,
            verbatim=conversation.output_format is not None,
            leading_space=self._tokenizer.adds_space and not (is_begun or constraint),
        )
        images = album.placed(rendered.text, tokens, self._tokenizer.vocabulary.literals)
        return Prompt(tokens, sorted(set(branch_points) - {0}), constraint, budget, images, self._tokenizer, reply)

    def constrain(self, output_format: OutputFormat) -> Constraint:
        """The checked constraint for a text completion. Blocks, like `prepare`."""
        return self._constrainer.for_format(output_format)

    def close(self) -> None:
        """Fails the calls that are still rendering, or that wait for the process that tries grammars."""
        self._plain.close()
        self._with_tools.close()
        self._constrainer.close()

    def _constraint(
        self, conversation: Conversation, dialect: Dialect | None, thought: Thought | None
    ) -> Constraint | None:
        tools, output_format = conversation.offered, conversation.output_format
        tags = self._traits.thought_tags
        header = tags.answer_header if tags else ""
        if dialect and tools and conversation.promises_a_form:
            return self._constrainer.for_tools(dialect, tools, conversation.tool_choice, output_format, thought, header)
        return self._constrainer.for_format(output_format, thought, header) if output_format else None

    def _check(self, conversation: Conversation) -> None:
        choice, names = conversation.tool_choice, [tool.name for tool in conversation.tools]
        if self._lack:
            raise UserError(f"this model has {self._lack}; use text completions, or serve it with --chat-template")
        if not conversation.messages:
            raise UserError("the conversation is empty; send at least one message")
        if reserved := RESERVED_KWARGS & conversation.template_kwargs.keys():
            raise UserError(f"chat_template_kwargs cannot set {min(reserved)!r}, which the server sets itself")
        for name in names:
            if not name or name != well_formed(name).strip() or not set(name).isdisjoint("<>[{\r\n"):
                raise UserError(f"{name!r} cannot be a tool's name; use letters, digits, '_', '-' and '.'")
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise UserError(f"two tools are named {repeated[0]!r}; give each its own name")
        if unknown := {choice.name, *(choice.allowed or ())} - {None, *names}:
            raise UserError(f"tool_choice names {unknown.pop()!r}, which is not among the tools")
        if choice.mode == "required" and not names:
            raise UserError("tool_choice requires a call, but no tools are offered")
        if names and choice.mode != "none" and self._traits.dialect is None:
            raise UserError(
                "this model's chat template has no way to call tools that htserve can read; send the request without "
                "tools, or serve the model with a --chat-template that has one"
            )
