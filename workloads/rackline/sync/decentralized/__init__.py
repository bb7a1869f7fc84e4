"""The decentralized strategy, based on GreedW: ranks measure bandwidth and compute speed during training."""
