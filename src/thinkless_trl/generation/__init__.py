"""One way to sample, local or from a server, for training, pairs, evaluation and chat."""
