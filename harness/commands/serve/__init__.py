"""`harness serve`: a local web page that shows each model's predictions for a typed comment."""
