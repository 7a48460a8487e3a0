"""`harness leaderboard`: ranks systems, with the analyses and tables that accompany a ranking."""
