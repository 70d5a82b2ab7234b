"""The default prompt and options for tests on the tiny LLaVA."""

TEXT = "<image> w1 w2 w3"
QUERY = "w1 w2 w3"
LOW_BETA_OPTIONS = {"agla_alpha": 1.0, "agla_beta": 0.1}  # Most steps have several candidates.
