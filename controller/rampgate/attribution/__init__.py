"""How outcomes, labels and clicks become units' values. `settling` is the way in."""
