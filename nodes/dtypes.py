"""Element types, and their names in torch and Triton."""

from sdpa_graph.nodes.enums import PublicEnum


class DataType(PublicEnum):
    NOT_SET = 0, "", ""
    FLOAT = 4, "float32", "fp32"
    DOUBLE = 8, "float64", "fp64"
    HALF = 2, "float16", "fp16"
    BFLOAT16 = 2, "bfloat16", "bf16"
    INT8 = 1, "int8", "i8"
    INT32 = 4, "int32", "i32"
    INT64 = 8, "int64", "i64"
    UINT8 = 1, "uint8", "u8"
    BOOLEAN = 1, "bool", "u1"
    FP8_E4M3 = 1, "float8_e4m3fn", "fp8e4nv"
    FP8_E5M2 = 1, "float8_e5m2", "fp8e5"
    FP8_E8M0 = 1, "float8_e8m0fnu", ""
    FP4_E2M1 = 1, "float4_e2m1fn_x2", ""

    def __init__(self, itemsize: int, torch_name: str, triton_name: str) -> None:
        self.itemsize = itemsize
        self.torch_name = torch_name
        self.triton_name = triton_name

    @property
    def is_float(self) -> bool:
        return "float" in self.torch_name


FLOAT, INT32, INT64, BOOLEAN = DataType.FLOAT, DataType.INT32, DataType.INT64, DataType.BOOLEAN

SIXTEEN_BIT = (DataType.HALF, DataType.BFLOAT16)
FP8 = (DataType.FP8_E4M3, DataType.FP8_E5M2)
WIDE_FLOATS = (*SIXTEEN_BIT, FLOAT)
FLOATS = (*FP8, *WIDE_FLOATS)
FP4 = DataType.FP4_E2M1
INT8 = DataType.INT8
EIGHT_BIT = (*FP8, INT8)  # that matrix units multiply
INTEGERS = (INT32, INT64)
ANY_INTEGERS = (*INTEGERS, INT8, DataType.UINT8)  # the narrow ones are computed in INT32
SUPPORTED = (FLOAT, *SIXTEEN_BIT, *FP8, *ANY_INTEGERS, BOOLEAN)

FP8_MAX = {DataType.FP8_E4M3: 448.0, DataType.FP8_E5M2: 57344.0}
FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # by the three bits below the sign
# A weight of at most 1 is rounded as 2**8 times itself, which uses the range and cannot saturate.
FP8_HEADROOM_BITS = 8
