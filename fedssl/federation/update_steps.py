"""What an algorithm builds its `update_steps` from."""

from fedssl.exchange.steps import Total, UpdateStep, WeightedMean

__all__ = ["Total", "UpdateStep", "WeightedMean"]
