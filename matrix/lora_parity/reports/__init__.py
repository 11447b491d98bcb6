"""Tables and sentences, made from a matrix and nothing else."""
