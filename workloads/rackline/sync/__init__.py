"""Collectives on a Plan's route: the Communicator, its strategies and its transports."""

from rackline.codecs import Parameter
from rackline.sync.bucket import Bucket
from rackline.sync.communicator import Communicator
from rackline.sync.context import CommContext
from rackline.sync.executor import SyncError
from rackline.sync.strategy import Strategy

__all__ = ["Bucket", "CommContext", "Communicator", "Parameter", "Strategy", "SyncError"]
