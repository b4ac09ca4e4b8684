"""Which mmproj file a model gets, and what it costs the plan."""

import shutil

import gguf
import pytest

from htserve.checkpoint import open_checkpoint
from htserve.checkpoint.header import read_header
from htserve.cli.plan_view import _offloading
from htserve.errors import UserError
from htserve.planning import Options, make_plan, parse_cards
from htserve.planning.companions import with_companions
from tests.builders import vision
from tests.builders.synthetic import build_quick
from tests.driving import plan_for
from tests.offload.spilling import spilling


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    return vision.smolvlm(tmp_path_factory.mktemp("seeing")).path


@pytest.fixture
def model(converted, tmp_path):
    shutil.copy(next(converted.parent.glob("mmproj*")), tmp_path / "mmproj-M-F16.gguf")
    return shutil.copy(converted, tmp_path / "M-Q8_0.gguf")


def chosen(model, is_parked=None, **options):
    checkpoint = with_companions(open_checkpoint(model), Options(**options), is_parked)
    return checkpoint.projector and checkpoint.projector.path.name, " ".join(checkpoint.notes)


def test_the_file_named_most_like_the_model_is_taken_and_a_flag_overrules_that(model):
    for name in "mmproj-F16.gguf", "mmproj-A-F16.gguf", "M.mmproj-f32.gguf":
        shutil.copy(model.with_name("mmproj-M-F16.gguf"), model.with_name(name))
    assert chosen(model) == ("mmproj-M-F16.gguf", "")
    assert chosen(model, mmproj=str(model.with_name("mmproj-F16.gguf"))) == ("mmproj-F16.gguf", "")
    assert chosen(model, mmproj="none") == (None, "")


def test_a_file_of_no_use_is_passed_over_and_refused_only_when_named(model):
    mmproj, other = model.with_name("mmproj-M-F16.gguf"), build_quick(model.with_name("Other.gguf"))
    assert chosen(other)[0] is None
    for path, named, words in (other, mmproj, "for another model"), (model, other, "not an mmproj file"):
        with pytest.raises(UserError, match=words):
            plan_for(path, mmproj=str(named))
    mmproj.write_bytes(mmproj.read_bytes().replace(b"idefics3", b"unheard!"))
    name, notes = chosen(model)
    assert name is None and "of the type 'unheard!'" in notes


@pytest.mark.parametrize("key", ["block_count", "patch_size", "attention.head_count", "projector.scale_factor"])
@pytest.mark.parametrize("value", [0, 7])
def test_a_wrong_size_is_refused(model, key, value):
    reader = gguf.GGUFReader(mmproj := model.with_name("mmproj-M-F16.gguf"), "r+")
    reader.fields[f"clip.vision.{key}"].parts[-1][0] = value
    with pytest.raises(UserError, match="damaged"):
        plan_for(model, mmproj=str(mmproj))


def test_conversations_parked_without_it_are_not_dropped_unasked(model):
    name, notes = chosen(model, lambda files: len(files) == 1)
    assert name is None and "--mmproj" in notes
    assert chosen(model, lambda files: True)[0]
    assert chosen(model, lambda files: len(files) == 1, mmproj=str(model.with_name("mmproj-M-F16.gguf")))[0]


@pytest.mark.parametrize("split", [{"rank_tp_ratio": (1, 1)}, {"rank_layer_ratio": (1, 1)}])
def test_the_first_rank_alone_pays_for_the_tower(model, split):
    seeing, blind = (plan_for(model, mmproj=mmproj, **split) for mmproj in (None, "none"))
    first, second = (a.budget.weights - b.budget.weights for a, b in zip(seeing.ranks, blind.ranks, strict=True))
    assert first >= sum(it.n_bytes for it in read_header(model.with_name("mmproj-M-F16.gguf")).tensors) and not second


def test_a_tower_that_nobody_asked_for_makes_no_model_too_large(model):
    def plan(host_bytes, **options):
        options = Options(device="cpu", context_length=64, **options)
        return make_plan(with_companions(open_checkpoint(model), options), [], options, host_bytes=host_bytes)

    low, high = 0, 1 << 32
    while high - low > 4096:  # the least that the text needs
        try:
            plan(middle := (low + high) // 2, mmproj="none")
            high = middle
        except UserError:
            low = middle
    assert not plan(high).models.vision and "does not fit, so images are not read" in " ".join(plan(high).reasons)
    with pytest.raises(UserError):
        plan(high, mmproj=str(model.with_name("mmproj-M-F16.gguf")))


def test_the_tower_leaves_the_card_before_any_layer_does(model):
    checkpoint = with_companions(open_checkpoint(model), Options())
    plan = spilling(make_plan(checkpoint, parse_cards("RTX 3090"), Options()), 0.01)
    assert "(the embedding; the vision tower)" in next(_offloading(plan))
