"""What a report must say of a broken rule."""

import re

INVALID, UNSUPPORTED = False, True


def assert_reported(graph, message, unsupported):
    report = graph.check("sm_90")
    found = [problem for problem in report.problems if re.search(message, problem.message)]
    assert [problem.unsupported for problem in found][:1] == [unsupported], report
    for problem in report.problems:
        assert "node" in problem.subject
        assert problem.fix
        assert re.search(r"tests.*\.py:\d+: ", problem.source)
