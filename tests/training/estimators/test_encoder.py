from harness.core.model_reference import resolve_model_reference
from harness.training.classifier import ClassifierInputs
from harness.training.estimators.encoder import load_pretrained_classifier


def test_context_is_truncated_before_text(tiny_models):
    weights = resolve_model_reference(tiny_models.create_classifier("kind", "rude"))
    network = load_pretrained_classifier(weights, "float32")
    network.max_length = 12
    texts = ["you fool", "you fool", "you fool " * 20]
    contexts = ["today", "the market " * 20, "today"]
    tokens = network.tokenize(ClassifierInputs(texts, contexts))
    assert (tokens.truncated_context_count, tokens.truncated_text_count) == (2, 1)
    assert tokens.lengths[1:] == [12, 12]
    assert "you fool" in network.tokenizer.decode(tokens.rows[1]["input_ids"])
