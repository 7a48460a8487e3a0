"""`harness sample` and `harness estimate`: label prevalence by prediction-powered inference."""
