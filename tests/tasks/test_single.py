from tests.helpers import create_toy_benchmark, write_csv


def test_errors_are_listed_by_decreasing_confidence(cli):
    rude_probabilities = [0.2, 0.6, 0.9, 0.4, 0.1, 0.7]  # The gold label of s0 and s3 is "rude".
    rows = [
        {"prediction": "rude" if p > 0.5 else "kind", "prob_rude": p, "prob_kind": 1 - p}
        for p in rude_probabilities
    ]
    [record] = cli.json(f"score {write_csv('p.csv', rows)} --data {create_toy_benchmark(6)} --errors 3")
    errors = record["tasks"]["tone"]["errors"]
    assert [(error["id"], error["gold"], error["confidence"]) for error in errors] == [
        ("s2", "kind", 0.9),
        ("s0", "rude", 0.8),
        ("s5", "kind", 0.7),
    ]
