"""Facts to sentences, and the one way to write a number. Nothing reads a sentence back."""
