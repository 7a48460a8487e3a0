"""The effect of perturbations on scores, as reported by `run`, `train`, `leaderboard` and `report`."""
