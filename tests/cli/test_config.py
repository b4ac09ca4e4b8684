"""Flags and the config file, as people type and save them."""

import pytest

from htserve.cli import main
from htserve.cli.flags import make_parser, parse_flags
from htserve.cli.llama_flags import advice_on
from htserve.cli.recipes import catalog_of
from htserve.errors import UserError

CONFIG = """\
port = 9000
allow-host = ["rig", "rig.lan"]
models-dir = "models"
context-length = "128k"
kv-cache-dtype = "q8_0"
chat-template-kwargs = { a = 1 }

[models."Qwen3.5"]
aliases = [
    "coder",
]
rank-tp-ratio = [2, 1]
temperature = 0.6

[models."Qwen3.5".presets.quick]
thinking = false
chat-template-kwargs = { b = 2 }

[models.renamed]
model = "models/other.gguf"
"""


@pytest.fixture
def config(tmp_path):
    (tmp_path / "models").mkdir()
    for name in "Qwen3.5", "other", "plain":
        (tmp_path / f"models/{name}.gguf").touch()
    return tmp_path / "htserve.toml"


def read(config, text, *arguments):
    config.write_bytes(text.encode())
    flags = parse_flags(["serve", "--config", str(config), *arguments])
    return flags, {offer.name: offer for offer in catalog_of(flags).offers()}


def test_a_flag_without_a_value_is_true_or_false(config):
    _, offers = read(
        config, 'models-dir = "models"\nenable-dp-attention = true\n[models.plain]\nenable-dp-attention = false'
    )
    assert [offers[name].recipe.options.enable_dp_attention for name in ("other", "plain")] == [True, False]
    with pytest.raises(UserError, match="line 1: enable-dp-attention: 'no' is not true or false"):
        read(config, 'enable-dp-attention = "no"')


def test_a_models_table_beats_the_command_line_which_beats_the_top_of_the_file(config):
    flags, offers = read(config, CONFIG, "--kv-cache-dtype", "q4_0", "--temperature", "1")
    assert (flags.port, flags.allow_host) == (9000, ["rig", "rig.lan"])
    assert offers.keys() == {"Qwen3.5", "quick", "renamed", "plain"}
    assert offers["renamed"].file == config.parent / "models/other.gguf"
    options, quick = offers["Qwen3.5"].recipe.options, offers["quick"].defaults
    assert (options.context_length, options.kv_cache_dtype, options.rank_tp_ratio) == (131_072, "q4_0", (2, 1))
    assert (quick.temperature, quick.thinking, quick.chat_template_kwargs) == (0.6, False, {"a": 1, "b": 2})
    assert (offers["plain"].defaults.temperature, offers["plain"].recipe.options.rank_tp_ratio) == (1, None)


@pytest.mark.parametrize(
    "variant",
    [
        "\ufeff" + CONFIG,
        CONFIG.replace("\n", "\r\n"),
        CONFIG.replace("-", "_"),
        CONFIG.replace("\ncontext", "\n--context"),
        CONFIG.replace('"128k"', "131_072").replace("[2, 1]", '"2,1"').replace("false", '"off"'),
    ],
    ids=["byte-order mark", "CRLF", "underscores", "dashes in front", "values as flags"],
)
def test_a_file_means_the_same_however_it_is_typed(config, variant):
    assert read(config, variant)[1] == read(config, CONFIG)[1]


def test_a_file_may_serve_one_model(config):
    config.write_text('model = "models/plain.gguf"\nthinking = false')
    assert parse_flags(["serve", "--config", str(config)]).model == str(config.parent / "models/plain.gguf")
    flags = parse_flags(["serve", "mine.gguf", "--config", str(config)])
    assert (flags.model, flags.thinking) == ("mine.gguf", False)


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("context-length", "context-lenght", "line 4: There is no key 'context-lenght'. The nearest is context-length"),
        ("context-length", "ctx-size", "line 4: --ctx-size is llama-server's flag. Use --context-length"),
        ("aliases", "aliasses", "line 9: There is no key 'aliasses'. The nearest is aliases."),
        ("0.6", '"hot"', "line 13: temperature: 'hot' is not a number from 0 to 100."),
        ('"q8_0"', '"q7"', "line 5: kv-cache-dtype: 'q7' is not one of f16, "),
        ("temperature", "port", "line 13: port is the whole server's."),
        ("thinking", "context-length", "line 16: A preset shares its model"),
        ('"Qwen3.5"', "Qwen3.5", 'line 8: A name with a dot needs quotes: "Qwen3.5".'),
        ('"coder"', '"renamed"', "line 19: The name 'renamed' is already taken."),
        ("port = 9000", "context_length = 9", "line 4: context-length is given twice"),
        ('"models"', r"'C:\models'", r"line 3: models-dir: 'C:\\models' is a Windows path."),
        ('"models"', r'"C:\new"', "line 3: models-dir: 'C:\\new' is a Windows path."),
        ('"models"', r'"C:\models"', "(at line 3, column"),
        ("other.gguf", "lost.gguf", "line 20: model: "),
        ("[models.renamed]", "[[models.renamed]]", "line 19: Each of the models is a table of its own"),
        ("Qwen3.5", "Qwen3.6", "Qwen3.6 needs a `model`, or the name of one in models-dir: "),
        ("port = 9000", 'default-model = "gpt"', "--default-model is 'gpt', but the models are: "),
    ],
)
def test_a_mistake_names_its_line_and_the_remedy(config, capsys, right, wrong, message, newline):
    config.write_bytes(CONFIG.replace(right, wrong).replace("\n", newline).encode())
    assert main(["serve", "--config", str(config), "--port", "0"]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-m m.gguf", "-m is llama-server's flag. Use the MODEL argument"),
        ("-hf owner/name", "-hf is llama-server's flag."),
        ("m.gguf --ctx-size=4096", "Use --context-length"),
        ("m.gguf -ngl 99", "Leave it out: what does not fit"),
        ("", "give either one MODEL, or a library"),
        ("m.gguf --models-dir .", "give either one MODEL, or a library"),
    ],
)
def test_a_wrong_command_line_is_told_the_right_one(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(["serve", *arguments.split()])
    assert message in capsys.readouterr().err


def test_no_flag_of_ours_is_taken_for_llama_servers():
    flags = make_parser().parse_args(["serve"]).parser.flags.values()
    assert advice_on(name for flag in flags for name in flag.option_strings) is None
