import pytest

from sdpa_graph.bench.ck.flags import Bias, Mask, read_flags

TOP, BOTTOM = "t", "b"


@pytest.mark.parametrize(
    ("name", "spellings", "meaning"),
    [
        ("mask", "0", Mask()),
        ("mask", "1 t t:-1,0 xt:0 xt:-1", Mask(TOP, -1, 0)),
        ("mask", "2 b xb:-5", Mask(BOTTOM, -1, 0)),
        ("mask", "t:4,3 xt:8", Mask(TOP, 4, 3)),
        ("mask", "b:3,3 xb:7", Mask(BOTTOM, 3, 3)),
        ("mask", "g:5,-2", Mask("g", 5, -2)),
        ("bias", "n 0", Bias()),
        ("bias", "e 1 e:0 elementwise", Bias("e", 0)),
        ("bias", "e:2 1:2", Bias("e", 2)),
        ("bias", "a:1 2:1 alibi:1", Bias("a", 1)),
        ("init", "ui 0", "ui"),
        ("init", "uf 1", "uf"),
        ("init", "tf 2", "tf"),
        ("s_k", "3,-1,0", (3, -1, 0)),
    ],
)
def test_spellings(name, spellings, meaning):
    for text in spellings.split():
        assert read_flags([f"-{name}={text}"]) == {name: meaning}


@pytest.mark.parametrize(
    "word",
    [
        *("-b", "b=2", "--b=2", "-b=0", "-b=2.5", "-h_k=0", "-s=-1", "-s=1,,2", "-mode=2"),
        *("-mask=3", "-mask=t:4", "-bias=e:3", "-bias=a:2", "-prec=fp8", "-scale=nan"),
        *("-p_drop=1", "-repeat=0", "-timer=wall", f"-drop_seed={2**64}"),
    ],
)
def test_a_malformed_flag_is_named(word):
    with pytest.raises(ValueError, match=word):
        read_flags([word])
