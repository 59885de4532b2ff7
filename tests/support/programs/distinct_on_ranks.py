"""Run under mpirun: `allreduce_counts` sums correctly, and its traffic does not grow with the rank count."""

import pickle

from mpilin.parallel.communicator import Communicator
from mpilin.parallel.distinct_strings import allreduce_counts

comm = Communicator.create_world()
shared_counts = {f"level {index}": 1 for index in range(2000)}
counts = allreduce_counts(comm, shared_counts | {f"rank {comm.rank}": 7})
assert counts == dict.fromkeys(shared_counts, comm.size) | {f"rank {rank}": 7 for rank in range(comm.size)}
assert comm.shared_bytes + comm.exchanged_bytes < 2 * len(pickle.dumps(counts))
assert all(keys == list(counts) for keys in comm.allgather(list(counts)))
comm.close()
