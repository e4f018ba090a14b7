"""One file for each way in which model servers answer."""
