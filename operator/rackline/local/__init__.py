"""A job's lifecycle on local processes: the same planner, policies and launcher, with no cluster."""

from rackline.local.run import LocalRun, LocalRunError

__all__ = ["LocalRun", "LocalRunError"]
