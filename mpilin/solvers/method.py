"""The interface between the planner and any fitting method: a solver, a homotopy or a tree grower."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

from mpilin import registry
from mpilin.io.source import DataStatistics
from mpilin.linalg import costs
from mpilin.linalg.matrix import Layout
from mpilin.options.training import Options
from mpilin.parallel.costs import NetworkLink
from mpilin.problem.family import Family

MAX_CHOLESKY_FEATURES = 2048  # up to this size, a Cholesky factorisation of the Hessian is cheap
MAX_RETAINED_PATHS = 21  # folds whose homotopies stay in memory for the next range of penalties
_UNFUSED_COST_FACTOR = 1.5  # with a column split, X v and X' u cannot share one read of X
_COLD_START_FACTOR = 3
_TYPICAL_PASSES = 40  # passes over which the cost of redistributing X is amortised
_REDISTRIBUTION_PASSES = 4  # cost of partitioning and reassembling X, in passes


@dataclass(frozen=True)
class ProblemSpec:
    """The properties of a fit that determine which methods support it, and at what cost.

    It is available before X is distributed. No method or property is collective.

    Attributes
    ----------
    options : Options
        Training options, with defaults resolved.
    statistics : DataStatistics
        Global size and storage of the data, exact or estimated.
    unpenalised_count : int
        Number of features whose penalty factor is 0.
    rank_count : int
        Number of MPI ranks.
    thread_count : int
        Threads per rank.
    link : NetworkLink
        Cost model of communication between ranks.
    memory_bytes : float
        Memory available per rank.
    is_homogeneous : bool
        Whether the same arithmetic gives bitwise identical results on every rank.
    target_bytes : float
        Size of the label matrix of a multi-target fit, summed over ranks.
    """

    options: Options
    statistics: DataStatistics
    unpenalised_count: int
    rank_count: int
    thread_count: int
    link: NetworkLink
    memory_bytes: float
    is_homogeneous: bool = False
    target_bytes: float = 0

    @cached_property
    def family(self) -> Family:
        """The loss family of `options.model`."""
        return registry.get_family(self.options.model)

    @property
    def has_l1(self) -> bool:
        """Whether the penalty has an l1 term."""
        return self.options.has_l1

    @property
    def has_l2(self) -> bool:
        """Whether the penalty has an l2 term."""
        return self.options.has_l2

    @property
    def requirements(self) -> set[str]:
        """The capabilities needed beyond an elastic net on a row-separable loss: groups, bounds or risk sets.

        The planner considers only methods whose `capabilities` include all of them.
        """
        options = self.options
        requirement_flags = {
            "groups": options.feature_groups,
            "bounds": options.has_bounds,
            "risk sets": self.family.is_survival,
        }
        return {name for name, is_required in requirement_flags.items() if is_required}

    @property
    def is_joint(self) -> bool:
        """Whether the loss couples a row's classes (softmax, ordinal), and so is not a `PointwiseLoss`."""
        return self.family.get_joint_loss(self.statistics.class_count) is not None

    @property
    def is_pointwise_elastic_net(self) -> bool:
        """Whether the loss is a `PointwiseLoss`, the penalty an elastic net, and only an intercept is unpenalised."""
        return not (self.requirements or self.is_joint or self.unpenalised_count)

    @property
    def output_count(self) -> int:
        """The number of margins per row: the class count for softmax, otherwise 1."""
        return self.family.count_outputs(self.statistics.class_count)

    @property
    def has_block_storage(self) -> bool:
        """Whether X is a dense or sparse block in memory, which kernels read by rows and ranks can exchange."""
        return not (self.statistics.is_streamed or self.statistics.is_packed)

    @property
    def cold_start_factor(self) -> float:
        """The work of one solve, relative to a solve that starts from the previous penalty of a path."""
        return 1 if self.options.has_path else _COLD_START_FACTOR

    @property
    def worker_count(self) -> int:
        """The total number of threads on all ranks."""
        return self.rank_count * self.thread_count

    def estimate_pass_seconds(self, split: str) -> float:
        """Estimate the wall time of one Hessian-vector product, including communication.

        Parameters
        ----------
        split : {"rows", "columns"}
            How X is partitioned among ranks.

        Returns
        -------
        float
            Seconds. For "columns" this includes the amortised cost of redistributing X.
        """
        statistics = self.statistics
        rank_count = self.rank_count
        read_seconds = costs.estimate_read_seconds(statistics.entry_count, statistics.is_dense, self.output_count)
        row_vector_size = statistics.row_count * self.output_count
        feature_vector_size = min(statistics.feature_count, statistics.entry_count) * self.output_count
        if split == "rows":
            # Each rank zeroes a full feature vector, but sends at most one element per local entry of X.
            message_size = min(feature_vector_size, statistics.entry_count * self.output_count / rank_count)
            local_seconds = (
                read_seconds + (row_vector_size + feature_vector_size) * costs.VECTOR_ENTRY_SECONDS
            ) / self.worker_count + feature_vector_size * costs.VECTOR_ENTRY_SECONDS / 4
            return local_seconds + costs.estimate_allreduce_seconds(self.link, rank_count, message_size)
        local_seconds = (
            _UNFUSED_COST_FACTOR * read_seconds + feature_vector_size * costs.VECTOR_ENTRY_SECONDS
        ) / self.worker_count
        replicated_seconds = row_vector_size * costs.VECTOR_ENTRY_SECONDS / self.thread_count
        # Each rank sends its entries once, and its row pointers to every other rank.
        redistribution_seconds = (
            costs.estimate_allreduce_seconds(
                self.link, rank_count, (statistics.entry_count / rank_count + statistics.row_count) / 2
            )
            + _REDISTRIBUTION_PASSES * read_seconds / rank_count
        )
        return (
            local_seconds
            + replicated_seconds
            + costs.estimate_allreduce_seconds(self.link, rank_count, row_vector_size)
            + redistribution_seconds / _TYPICAL_PASSES
        )

    @property
    def cheaper_split(self) -> str:
        """The split, "rows" or "columns", with the lower estimated time per pass.

        A pass allreduces a feature vector under a row split, and a row vector under a column split. With one rank, or
        no more features than rows, the result is always "rows".
        """
        if self.rank_count == 1 or self.statistics.feature_count <= self.statistics.row_count:
            return "rows"
        return min(("rows", "columns"), key=self.estimate_pass_seconds)


class MemoryEstimate(NamedTuple):
    """A method's peak memory per rank, as measured by tracemalloc.

    `row_vectors` and `feature_vectors` count float64 vectors with one element per local row or local feature.
    `copies_of_x` is a multiple of the rank's shard of X.
    """

    row_vectors: float = 18
    feature_vectors: float = 26
    copies_of_x: float = 1
    other_bytes: float = 0

    def add(
        self, row_vectors: float = 0, feature_vectors: float = 0, copies_of_x: float = 0, other_bytes: float = 0
    ) -> "MemoryEstimate":
        """Return a copy with each argument added to the field of the same name."""
        increments = (row_vectors, feature_vectors, copies_of_x, other_bytes)
        return MemoryEstimate(*(value + increment for value, increment in zip(self, increments, strict=True)))


class Method:
    """Base class that describes a fitting method to the planner: supported problems, layout and memory.

    The planner calls the class methods without creating an instance. None of them is collective.

    Attributes
    ----------
    fitter : str
        Key in `registry.FITTERS` of the fitter that runs the method.
    specific_options : tuple of str
        Names of the solver-specific `Options` fields that the method accepts.
    splits : tuple of str
        Supported partitions of X among ranks: "rows", "columns" or both.
    base_memory : MemoryEstimate
        Peak memory per rank, before any problem-dependent terms of `estimate_memory`.
    defines_path : bool
        Whether the method computes its own regularisation path, instead of solving on a grid of penalties.
    capabilities : frozenset of str
        The members of `ProblemSpec.requirements` that the method supports.
    """

    fitter: ClassVar[str] = "linear"
    specific_options: ClassVar[tuple[str, ...]] = ()
    splits: ClassVar[tuple[str, ...]] = ("rows", "columns")
    base_memory: ClassVar[MemoryEstimate] = MemoryEstimate()
    defines_path: ClassVar[bool] = False
    capabilities: ClassVar[frozenset[str]] = frozenset()

    @classmethod
    def supports_problem(cls, spec: ProblemSpec) -> bool:
        """Return whether the method can solve `spec`; by default, if the loss is smooth and there is no l1.

        The planner checks `capabilities` and `splits` separately.
        """
        return spec.family.is_smooth and not spec.has_l1

    @classmethod
    def is_fastest(cls, spec: ProblemSpec) -> bool:
        """Return whether `--solver auto` should select the method for `spec`.

        The answer applies only if the method supports `spec` and no earlier entry of `registry.AUTO_SOLVERS` was
        selected.
        """
        return True

    @classmethod
    def choose_split(cls, spec: ProblemSpec) -> str:
        """Return the split for `--split auto`: the only member of `splits`, or else `spec.cheaper_split`."""
        return cls.splits[0] if len(cls.splits) == 1 else spec.cheaper_split

    @classmethod
    def choose_layout(cls, spec: ProblemSpec, split: str) -> Layout:
        """Return how X and the feature vectors are to be stored.

        Parameters
        ----------
        spec : ProblemSpec
            The problem to solve.
        split : {"rows", "columns"}
            The split requested by the user or returned by `choose_split`.

        Returns
        -------
        Layout
            By default row-major, without empty columns, and with long feature vectors partitioned among ranks.
        """
        return Layout(split, splits_vectors=True, is_compact=True)

    @classmethod
    def estimate_memory(cls, spec: ProblemSpec, layout: Layout) -> MemoryEstimate:
        """Estimate the method's peak memory per rank.

        Parameters
        ----------
        spec : ProblemSpec
            The problem to solve.
        layout : Layout
            The result of `choose_layout`.

        Returns
        -------
        MemoryEstimate
            By default `base_memory`. The fitter adds its own arrays.
        """
        return cls.base_memory


def estimate_used_features(statistics: DataStatistics) -> float:
    """Return the expected number of non-empty columns, assuming uniformly distributed entries."""
    if statistics.is_dense or not statistics.feature_count:
        return statistics.feature_count
    return -statistics.feature_count * math.expm1(-statistics.entry_count / statistics.feature_count)
