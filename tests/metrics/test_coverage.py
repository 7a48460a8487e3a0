"""A short version of `python -m perf.intervals targets`, with bounds that allow for its few trials."""

import pytest

from perf.simulation import DAVIDSON, SimulationConfig, simulate

TRIAL_COUNT = 300  # A rate of 95% then has a standard error of 1.3 points.
CONFIGS = {
    "rotated": SimulationConfig(400, examples_sd=0.5, gain=0.5),
    "rotated-groups": SimulationConfig(400, examples_sd=0.5, groups=60, gain=0.6),
    "3-seeds": SimulationConfig(400, seeds=3, seed_sd=0.1, gain=0.5),
    "5-seeds-groups": SimulationConfig(400, seeds=5, seed_sd=0.1, groups=60, gain=0.4),
    "prompts": SimulationConfig(400, prompts=5, prompt_sd=0.15, gain=0.5),
    "rare-label": SimulationConfig(100, DAVIDSON, gain=0.6),
}


@pytest.mark.parametrize("config_name", CONFIGS)
def test_simulated_error_rates_meet_their_targets(config_name):
    rates = simulate(CONFIGS[config_name], TRIAL_COUNT)
    assert 0.92 <= rates.coverage <= 0.98
    assert rates.false_positives <= 0.08
    assert rates.power >= 0.65
