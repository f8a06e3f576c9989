from benchmarks.route_simulation import (
    POLICIES,
    Arrival,
    Costs,
    ideal_reloads,
    make_trace,
    simulate,
)

COSTS = Costs(step=5, step_per_row=0.05, prefill_per_token=0.02, adapter_load=50)


def test_one_replica_under_light_traffic_is_the_ideal_cache_and_pays_the_stated_costs():
    trace = [
        Arrival(1000.0 * number, f"a{number * number % 163}", 1024, 10) for number in range(400)
    ]
    outcome = simulate(POLICIES["round-robin"](1, 0), trace, COSTS)
    assert outcome.reloads == ideal_reloads(trace, 1) > 0
    assert round(outcome.p99_ms, 2) == 50 + 5 + 1024 * 0.02


def test_placement_reloads_far_less_than_policies_that_cannot_see_idle_adapters():
    trace = make_trace(4, 500, 2, COSTS, seed=0)
    reloads = {
        name: simulate(policy(4, 0), trace, COSTS).reloads for name, policy in POLICIES.items()
    }
    assert 3 * reloads["manylora"] < min(
        reloads[name] for name in ("round-robin", "least-queue", "lora-affinity-scorer")
    )
