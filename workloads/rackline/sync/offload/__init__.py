"""Routes through helper processes: parameter servers, switch aggregators and NIC engines.

Such a process is a role. Each route has a `Strategy` in the workers and a `Service` in the role.
"""

from rackline.sync.offload.role import serve

__all__ = ["serve"]
