"""What a look finds, as data. `messages` turns these into sentences."""
