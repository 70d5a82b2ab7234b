"""`agla eval`: runs quality benchmarks as a client of an OpenAI-compatible server."""


class EvalError(ValueError):
    """A problem that the user can fix. The message states the cause and the remedy."""
