"""Plan, simulate and analyze: the live decision, asked about traffic that is not live."""
