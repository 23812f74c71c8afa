from sdpa_graph.frontend.planning import specializations
from sdpa_graph.pytorch.runtime.cache import LaunchCache


def test_tables_let_go_of_dropped_plans_and_a_plan_in_use_is_dropped_only_once(monkeypatch):
    monkeypatch.setattr(specializations, "_MAX_KINDS", 8)
    plans, table, planned = specializations.Specializations(), LaunchCache(), []

    def call(kind):
        if kind not in table:
            table.add(kind, plans.find(kind, [], lambda _: planned.append(kind)))

    for number in range(100):
        call("steady")
        call(number)
        assert len(table) <= 8
    # The table hides its use from the planner until the first eviction, and never after.
    assert planned.count("steady") == 2
