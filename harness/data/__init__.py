"""Reading tables and Hub data sets into splits, and sampling, slicing and perturbing them."""
