"""The grammar that binds a reply, checked in the front so that it is enforced or refused."""

from collections.abc import Mapping

from llguidance.gbnf_to_lark import any_to_lark

from htserve.errors import UserError
from htserve.messages import Constraint
from htserve.text.conversation import JsonSchema, OutputFormat, Regex, Tool, ToolChoice
from htserve.text.dialects import Dialect
from htserve.text.lark import ANY_TEXT, Rules, literal, regex
from htserve.text.quoting import well_formed
from htserve.text.schemas import Schema, properties
from htserve.text.thoughts import Thought

MAX_GRAMMAR_CHARS = 1 << 20


def make_constraint(
    markers: Mapping[str, int],
    output_format: OutputFormat | None,
    thought: Thought | None = None,
    dialect: Dialect | None = None,
    tools: tuple[Tool, ...] = (),
    choice: ToolChoice | None = None,
) -> Constraint | None:
    """`tools` are those that the model may call. None if the reply is free."""
    choice = choice or ToolChoice()
    must_call = choice.mode == "required"
    if not (output_format or must_call or any(tool.strict for tool in tools)):
        return None

    rules = Rules(markers)
    options = []
    if output_format and not must_call:
        options.append(_format_rule(rules, output_format))
    if dialect and tools:
        call = rules.either(_tool_rule(rules, dialect, tool) for tool in tools)
        calls = dialect.calls_rule(rules, call, parallel=choice.parallel and choice.name is None)
        if output_format or must_call or dialect.place == "start":
            options.append(f"{dialect.opener_rule(rules)} {calls}")
        else:
            options.append(f"{rules.text_through(dialect.openers[0])} {calls}")
        if not (output_format or must_call):
            options.append(r"/([^{](?s:.*))?/" if dialect.place == "start" else ANY_TEXT)
    start, after_token = rules.either(options), None

    if thought:
        tags = thought.tags
        after_thought = f"{literal(tags.gap)} {start}"
        # A free thought could end in a free call, so with tools the grammar has to follow the thought too.
        if thought.is_open and tags.closer in markers and not tools:
            start, after_token = after_thought, markers[tags.closer]
        elif thought.is_open:
            start = f"{rules.text_through(tags.closer)} {after_thought}"
        else:
            start = f"{rules.text(tags.opener)} {rules.text_through(tags.closer)} {after_thought} | {start}"

    grammar = rules.compile(start)
    if len(grammar) > MAX_GRAMMAR_CHARS:
        raise UserError(f"the schema or grammar is over {MAX_GRAMMAR_CHARS} characters long; use a smaller one")
    if fault := rules.fault(start):
        raise UserError(f"the output format cannot be enforced: {fault}")
    return Constraint(grammar, after_token)


def _format_rule(rules: Rules, output_format: OutputFormat) -> str:
    if isinstance(output_format, JsonSchema):
        return rules.json(output_format.schema)
    if isinstance(output_format, Regex):
        return rules.subgrammar(f"start: {regex(well_formed(output_format.pattern))}")
    if len(output_format.text) > MAX_GRAMMAR_CHARS:
        raise UserError(f"the grammar is over {MAX_GRAMMAR_CHARS} characters long; use a smaller one")
    try:
        return rules.subgrammar(any_to_lark(output_format.text))
    except Exception as error:  # the converter raises no narrower kind
        raise UserError(f"the grammar is neither Lark, with a 'start' rule, nor valid GBNF: {error}") from None


def _tool_rule(rules: Rules, dialect: Dialect, tool: Tool) -> str:
    """A strict tool is enforced or refused. Any other is held to as much of its schema as can be enforced."""
    # As JSON Schema has it an object may hold any other key, which no tool wants and which lets a model ramble.
    closed = {"additionalProperties": False} if "properties" in tool.parameters or not tool.parameters else {}
    schema: Schema = closed | tool.parameters | {"type": "object"}
    trial = Rules(rules.markers)
    try:
        fault = trial.fault(dialect.call_rule(trial, tool.name, schema, lenient=not tool.strict))
    except UserError as error:
        fault = str(error)
    if fault and tool.strict:
        raise UserError(f"the parameters of the strict tool {tool.name!r} cannot be enforced: {fault}")
    return dialect.call_rule(rules, tool.name, _names_only(schema) if fault else schema, lenient=not tool.strict)


def _names_only(schema: Schema) -> Schema:
    names = list(properties(schema))
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    return {
        "type": "object",
        "properties": {name: {} for name in names},
        "required": [name for name in names if name in required],
    }
