import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vllm_accel.eagle3 import aux_layers
from vllm_accel.eagle3.aux_layers import AuxLayerError

IDS = st.lists(st.integers(-3, 70), min_size=1, max_size=6).map(tuple)
DEPTHS = st.integers(1, 64)


def test_a_refusal_names_the_ids_the_depth_and_the_way_out():
    with pytest.raises(AuxLayerError) as refusal:
        aux_layers.fit((2, 30, 58), 8, shrunk=lambda: False)
    assert str(refusal.value) == (
        "The draft asks for hidden states from layers 2, 30 and 58, but the target has 8 layers. "
        "It was probably trained for another model. "
        "To choose layers yourself, set VLLM_ACCEL_AUX_LAYERS=2,4,5."
    )


@given(IDS, DEPTHS)
def test_a_shrunk_target_always_gives_one_state_for_each_id(ids, depth):
    layers = aux_layers.fit(ids, depth, shrunk=lambda: True)
    assert len(layers.ids) == len(ids)
    assert all(0 <= each <= depth for each in layers.ids)
    fitted = min(ids) >= 0 and max(ids) <= depth
    assert (layers.ids == ids) == fitted == (layers.warning is None)


@given(st.integers(1, 6), DEPTHS)
def test_the_suggested_setting_is_accepted(count, depth):
    with pytest.raises(AuxLayerError) as refusal:
        aux_layers.fit((depth + 1,) * count, depth, shrunk=lambda: False)
    suggested = tuple(map(int, re.search(r"=([\d,]+)", str(refusal.value))[1].split(",")))
    assert aux_layers.override(suggested, depth, count).ids == suggested


@pytest.mark.parametrize("ids", [(2, "4", 5), (2, None, 5), (2, 4.5, 5), (2, [4], 5)])
def test_ids_that_are_not_whole_numbers_are_refused(ids):
    with pytest.raises(AuxLayerError, match=re.escape(repr(ids[1]))):
        aux_layers.fit(ids, 8, shrunk=lambda: False)


@pytest.mark.parametrize(
    ("ids", "cause"),
    [((2, 4), "the draft takes 3 hidden states"), ((2, 4, 9), "Use ids from 0 to 8")],
)
def test_a_wrong_override_is_refused(ids, cause):
    with pytest.raises(AuxLayerError, match=f"VLLM_ACCEL_AUX_LAYERS.*{cause}"):
        aux_layers.override(ids, 8, count=3)
