import pytest

import sdpa_graph as cudnn

MEMBERS = {
    "data_type": "NOT_SET FLOAT DOUBLE HALF BFLOAT16 INT8 INT32 INT64 UINT8 BOOLEAN "
    "FP8_E4M3 FP8_E5M2 FP8_E8M0 FP4_E2M1",
    "diagonal_alignment": "TOP_LEFT BOTTOM_RIGHT",
    "attention_implementation": "AUTO COMPOSITE UNIFIED",
    "heur_mode": "A B FALLBACK OPENSOURCE",
    "build_plan_policy": "HEURISTICS_CHOICE ALL",
    "reduction_mode": "ADD MUL MIN MAX AMAX AVG NORM1 NORM2 MUL_NO_ZEROS NOT_SET",
    "tensor_reordering": "NONE INT8x32 F16x16 F8_128x4",
    "scalar_type": "RUNTIME_PARAM COMPILE_TIME_CONST",
    "reshape_mode": "VIEW_ONLY LOGICAL",
}


@pytest.mark.parametrize("enum_name", MEMBERS)
def test_members_have_cudnn_s_names_and_reach_each_other(enum_name):
    enum, names = getattr(cudnn, enum_name), MEMBERS[enum_name].split()
    for name in names:
        member = getattr(enum, name)
        assert (member.name, str(member)) == (name, f"{enum_name}.{name}")
        assert [getattr(member, other) for other in names] == [enum[other] for other in names]
