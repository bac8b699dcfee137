"""Data-parallel training over MPI. Without a launcher there is one rank, and no MPI is needed."""

from rabbet.distributed.collectives import all_gather, all_reduce, broadcast
from rabbet.distributed.replicas import DistributedOptimizer, Shard, share_batch_norm, synchronize
from rabbet.distributed.world import RankError, local_rank, rank, size

__all__ = [
    "DistributedOptimizer",
    "RankError",
    "Shard",
    "all_gather",
    "all_reduce",
    "broadcast",
    "local_rank",
    "rank",
    "share_batch_norm",
    "size",
    "synchronize",
]
