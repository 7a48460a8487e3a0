"""The display names of systems and runs."""

from tests.helpers import create_toy_benchmark, make_toy_labels, write_prediction_file


def test_runs_of_one_system_get_the_shortest_unique_path_suffix(cli):
    create_toy_benchmark(6)
    for path in ("x/first/p.json", "y/first/p.json", "second/p.json", "second/q.json"):
        write_prediction_file(path, make_toy_labels(6), model_name="m")
    output = cli("score x/first y/first second --data toy").out
    for expected_suffix in ("x/first/p.json", "y/first/p.json", "second/p.json", "q.json"):
        assert f"m [{expected_suffix}]: tone" in output
