"""The two trainers and their configs: the only code that touches TRL's private methods."""
