import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_accel.methods import aux_layers
from vllm_accel.methods.aux_layers import AuxLayerError, Claims

IDS = st.lists(st.integers(-3, 70), min_size=1, max_size=6).map(tuple)
DEPTHS = st.integers(1, 64)


def test_a_refusal_names_the_ids_the_depth_and_the_way_out():
    with pytest.raises(AuxLayerError) as refusal:
        aux_layers.fit((2, 30, 58), 8, shrunk=False)
    assert str(refusal.value) == (
        "The draft asks for hidden states from layers 2, 30 and 58, but the target has 8 layers. "
        "It was probably trained for another model. "
        "To choose layers yourself, set VLLM_ACCEL_AUX_LAYERS=2,4,5."
    )


@given(IDS, DEPTHS)
def test_a_shrunk_target_always_gives_one_state_for_each_id(ids, depth):
    layers = aux_layers.fit(ids, depth, shrunk=True)
    assert len(layers.ids) == len(ids)
    assert all(0 <= each <= depth for each in layers.ids)
    fitted = min(ids) >= 0 and max(ids) <= depth
    assert (layers.ids == ids) == fitted == (layers.warning is None)


@given(st.integers(1, 6), DEPTHS)
def test_the_suggested_setting_is_accepted(count, depth):
    with pytest.raises(AuxLayerError) as refusal:
        aux_layers.fit((depth + 1,) * count, depth, shrunk=False)
    suggested = tuple(map(int, re.search(r"=([\d,]+)", str(refusal.value))[1].split(",")))
    assert aux_layers.override(suggested, depth, count).ids == suggested


@pytest.mark.parametrize("ids", [(2, "4", 5), (2, None, 5), (2, 4.5, 5), (2, [4], 5)])
def test_ids_that_are_not_whole_numbers_are_refused(ids):
    with pytest.raises(AuxLayerError, match=re.escape(repr(ids[1]))):
        aux_layers.fit(ids, 8, shrunk=False)


@pytest.mark.parametrize(
    ("ids", "cause"),
    [((2, 4), "the draft takes 3 hidden states"), ((2, 4, 9), "Use ids from 0 to 8")],
)
def test_a_wrong_override_is_refused(ids, cause):
    with pytest.raises(AuxLayerError, match=f"VLLM_ACCEL_AUX_LAYERS.*{cause}"):
        aux_layers.override(ids, 8, count=3)


@pytest.mark.parametrize(
    ("nested", "depth", "inputs", "guessed"),
    [
        ((2, 3, 6), 8, (2, 3, 6), True),
        ((1, 46, 90), 94, (2, 47, 91), False),  # SpecForge's Qwen3-235B
        ((2, 30, 58), 61, (2, 30, 58), False),  # AQ-MedAI's Kimi
        ((24, 30, 36), 36, (24, 30, 36), False),  # NVIDIA's gpt-oss v3
        ((1, 17, 36), 36, (1, 17, 36), False),
        ((1, 21, 40), 43, (2, 22, 41), True),  # DeepSeek-V4-Flash
        ((4, 20, 40), 45, (4, 20, 40), True),  # Step 3.5
    ],
)
def test_nested_ids_are_read_by_the_evidence(nested, depth, inputs, guessed):
    layers = aux_layers.interpret(Claims(nested=nested), depth)
    assert (layers.ids, layers.guessed) == (inputs, guessed)
    assert ("as outputs" in layers.reason) == (inputs != nested)


def test_top_level_ids_mean_inputs_and_absent_ones_are_a_guess():
    assert aux_layers.interpret(Claims((1, 46, 90)), 94) == aux_layers.AuxLayers((1, 46, 90))
    default = aux_layers.interpret(Claims(), 80)
    assert (default.ids, default.guessed) == ((2, 40, 77), True)


def test_two_lists_must_name_the_same_layers_unless_the_user_chooses():
    def choose(nested, chosen=None):
        return aux_layers.choose(Claims((2, 4, 6), nested), 8, 3, chosen, False).ids

    assert choose((2, 4, 6)) == choose((1, 3, 5)) == choose((1, 2, 3), (2, 4, 6)) == (2, 4, 6)
    with pytest.raises(AuxLayerError, match="2, 4 and 6 at its top level, but layers 1, 2 and 3"):
        choose((1, 2, 3))
