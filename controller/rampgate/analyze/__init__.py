"""`rampgate analyze`: the live decision, asked about an experiment that was logged."""
