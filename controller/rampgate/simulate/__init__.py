"""`rampgate plan` and `rampgate simulate`: the live decision, asked about made-up traffic."""
