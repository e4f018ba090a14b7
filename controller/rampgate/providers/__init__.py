"""Outside systems of metrics: one file for each, and the poller that reads them all."""
