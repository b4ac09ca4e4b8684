"""The grammar that binds a reply, tried in the front so that it is enforced or refused before the request is queued."""

from collections.abc import Sequence
from dataclasses import replace

from llguidance.gbnf_to_lark import any_to_lark

from htserve.errors import UserError
from htserve.messages import Constraint
from htserve.text.call_grammar import CallGrammar
from htserve.text.conversation import JsonSchema, OutputFormat, Regex, Tool, ToolChoice
from htserve.text.dialects import Dialect
from htserve.text.lark import ANY_TEXT, Rules, regex
from htserve.text.schemas import properties
from htserve.text.thoughts import Thought
from htserve.text.tokenizer import Tokenizer
from htserve.text.trials import Stopped, Trials

MAX_GRAMMAR_CHARS = 1 << 20
MAX_WRITTEN_CHARS = 1 << 18  # of Lark or GBNF, where two characters make a level of nesting
MAX_GBNF_RULES = 1024  # converting them takes quadratic time


class Constrainer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._trials = Trials(tokenizer.vocabulary, tokenizer.end_tokens)
        self._markers = tokenizer.vocabulary.markers

    def for_format(self, output_format: OutputFormat, thought: Thought | None = None, header: str = "") -> Constraint:
        """`header` is what the model writes before an answer, if its reply has channels."""
        rules = Rules(self._markers)
        answer = f"{rules.text(header)} {_format_rule(rules, output_format)}"
        if thought and thought.is_open and thought.tags.closer in self._markers:
            grammar = self._checked(rules, f"{rules.text(thought.tags.gap)} {answer}")
            return Constraint(grammar, after_token=self._markers[thought.tags.closer])
        return Constraint(self._checked(rules, _after_thought(rules, thought, answer)))

    def for_tools(
        self,
        dialect: Dialect,
        tools: Sequence[Tool],
        choice: ToolChoice,
        output_format: OutputFormat | None,
        thought: Thought | None,
        header: str,
    ) -> Constraint:
        """The grammar follows the thought too, which could end in a call."""

        def build(tools: Sequence[Tool]) -> Constraint:
            rules = Rules(self._markers)
            answer = _answer_rule(rules, dialect, tools, choice, output_format, header)
            return Constraint(self._checked(rules, _after_thought(rules, thought, answer)))

        tools = [tool for tool in tools if choice.allows(tool.name)]
        try:
            return build(tools)
        except Stopped:  # each tool alone could take as long again
            raise
        except UserError:  # only now is it worth trying each tool alone
            return build([self._enforceable(dialect, tool) for tool in tools])

    def close(self) -> None:
        self._trials.close()

    def _enforceable(self, dialect: Dialect, tool: Tool) -> Tool:
        """A strict tool is enforced or refused. One odd schema among the others must not fail the request."""
        rules = Rules(self._markers)
        try:
            self._checked(
                rules,
                CallGrammar(rules, dialect, [tool], parallel=False).calls(),
                f"the schema of the tool {tool.name!r}",
            )
        except UserError as error:
            if tool.strict or isinstance(error, Stopped):
                raise
            names, required = list(properties(tool.parameters)), tool.parameters.get("required")
            required = [name for name in names if isinstance(required, list) and name in required]
            return replace(tool, parameters={"properties": {name: {} for name in names}, "required": required})
        return tool

    def _checked(self, rules: Rules, start: str, subject: str = "the output format") -> str:
        grammar = rules.compile(start)
        _check_size(grammar, MAX_GRAMMAR_CHARS)
        if fault := self._trials.fault(grammar):
            raise UserError(f"{subject} cannot be enforced: {fault}")
        return grammar


def _format_rule(rules: Rules, output_format: OutputFormat) -> str:
    if isinstance(output_format, JsonSchema):
        return rules.json(output_format.schema)
    if isinstance(output_format, Regex):
        return rules.subgrammar(f"start: {regex(output_format.pattern)}")
    _check_size(output_format.text, MAX_WRITTEN_CHARS)
    if output_format.text.count("::=") > MAX_GBNF_RULES:
        raise UserError(f"the GBNF grammar has over {MAX_GBNF_RULES} rules; use fewer, or write it in Lark")
    try:
        return rules.subgrammar(any_to_lark(output_format.text))
    except Exception as error:  # the converter raises no narrower kind
        raise UserError(f"the grammar is neither Lark, with a 'start' rule, nor valid GBNF: {error}") from None


def _answer_rule(
    rules: Rules,
    dialect: Dialect,
    tools: Sequence[Tool],
    choice: ToolChoice,
    output_format: OutputFormat | None,
    header: str,
) -> str:
    grammar = CallGrammar(rules, dialect, tools, parallel=choice.parallel and choice.name is None)
    if choice.mode == "required":
        return grammar.calls()
    if output_format:
        return rules.either([grammar.calls(), f"{rules.text(header)} {_format_rule(rules, output_format)}"])
    if header:
        return rules.either([grammar.calls(), f"{rules.text(header)} {ANY_TEXT}"])
    if dialect.place == "start":
        return rules.either([grammar.calls(), r"/(\s*[^{\s](?s:.*))?/"])
    return rules.either([grammar.text_and_calls(), ANY_TEXT])


def _after_thought(rules: Rules, thought: Thought | None, answer: str) -> str:
    if thought is None:
        return answer
    rest = f"{rules.text_through(thought.tags.closer)} {rules.text(thought.tags.gap)} {answer}"
    return rest if thought.is_open else f"{rules.text(thought.tags.opener)} {rest} | {answer}"


def _check_size(grammar: str, limit: int) -> None:
    if len(grammar) > limit:
        raise UserError(f"the schema or grammar is over {limit} characters long; use a smaller one")
