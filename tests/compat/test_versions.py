import sdpa_graph as cudnn


def test_the_backend_version_opens_every_gate_as_a_number_and_as_text():
    assert cudnn.backend_version() == 92900
    assert cudnn.backend_version_string() == "9.29.0"
