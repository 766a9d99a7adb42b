"""What a run's metrics say when it went wrong."""

COLLAPSE = (
    "the representation has collapsed to very few dimensions. If it does not recover, try a lower "
    "--lr or --server.lr, a --server.warmup, or a lower --method.temperature"
)
