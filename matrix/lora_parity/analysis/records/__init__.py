"""What analysis reads, and how it asks for more: the script, questions, and each side's records."""
