"""Under `Optimizer`: each parameter's gradient is summed by its first holder, who passes it to the second."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import nn

from steadystep.contract.batch import BatchPlan
from steadystep.training.base.memory_layout import separate_gradients
from steadystep.training.comm.group import Group
from steadystep.training.comm.point_to_point import exchange
from steadystep.training.reduction.bitwise import as_gradient_of, gradients_of
from steadystep.training.reduction.buffers import Buffers
from steadystep.training.reduction.running_statistics import RunningStatistics
from steadystep.training.reduction.tree import PartialSums, Subtree, TreeSum, Vector, subtrees

_BYTES_AT_ONCE = 2**24  # from one worker to all

Window = list[tuple[int, int, int]]  # pieces of parameters, each with its start and its end


class ShardedReduction:
    """Along the same tree as without sharding. Under Rounding its leaves are the workers, not the micro-batches."""

    def __init__(
        self,
        parameters: Sequence[nn.Parameter],
        buffers: Buffers,
        device: torch.device,
        holders_of: Callable[[], Mapping[int, Sequence[int]]],
        *,
        bitwise: bool,
    ) -> None:
        """`holders_of` gives the ranks by the parameter's id."""
        self._parameters, self._buffers, self._holders_of, self._bitwise = parameters, buffers, holders_of, bitwise
        self._device, self._tree = device, PartialSums()
        self._statistics = RunningStatistics(buffers)
        wide = torch.empty(0, dtype=torch.float64, device=device)
        self._statistics_tree = (
            TreeSum(wide, [self._statistics.length]) if bitwise and self._statistics.length else None
        )
        self._statistics_sum: Sequence[torch.Tensor] = ()
        self._sums: dict[int, torch.Tensor] = {}
        self.scale_of: Callable[[nn.Parameter], torch.Tensor] | None = None  # set for a step that measures the noise
        self.squares: list[float] = []  # then: of each pass, over the parameters that were summed here

    def begin(self, group: Group, plan: BatchPlan) -> None:
        self._group, self._numbers_of = group, plan.micro_batch_numbers()
        each_worker = [range(rank, rank + bool(own)) for rank, own in enumerate(self._numbers_of)]
        self._leaves_of = self._numbers_of if self._bitwise else each_worker
        self._own_leaves = iter(self._leaves_of[group.rank])
        self._used = [False] * len(self._parameters)
        self._sums, self.scale_of, self.squares, self._tree = {}, None, [], PartialSums()

    def backward(self, loss: torch.Tensor, *, last: bool) -> None:
        if loss.requires_grad:
            torch.autograd.backward(loss)
        if not self._bitwise:
            separate_gradients(self._parameters)
            return
        self._add_leaf(number := next(self._own_leaves))
        if self._statistics_tree:
            self._statistics_tree.add(Subtree(number, 1), [self._statistics.term(number, self._numbers_of[-1].stop)])
        if not last:
            self._buffers.restore()

    def finish(self) -> list[bool]:
        group, holders = self._group, self._holders_of()
        for number in self._own_leaves:  # under Rounding its one, even if memory ran out
            self._add_leaf(number)
        source = max(rank for rank, own in enumerate(self._numbers_of) if own) if self._bitwise else 0
        self._buffers.start_sharing(group, source)
        if self._statistics_tree:
            self._statistics_sum = self._statistics_tree.across(group, self._numbers_of)
        own, of_each = self._tree.take(), [holders[id(one)] for one in self._parameters]
        # A sum takes the place of this worker's first term of it.
        sums = {
            index: own[0][index] if own else one.new_empty(one.numel())
            for index, one in enumerate(self._parameters)
            if group.rank in of_each[index]
        }
        self._sum_on_first_holders(own, [first for first, *_ in of_each], sums)
        del own
        exchange(group, [(of_each[index][0], of_each[index][1], [total]) for index, total in sums.items()])
        self._sums = {id(self._parameters[index]): total for index, total in sums.items()}
        return self._used

    def sums(self) -> Mapping[int, torch.Tensor]:
        return self._sums | dict(zip([id(self._statistics)], self._statistics_sum, strict=False))

    def counts_of_passes(self, counts: Sequence[float]) -> list[float]:
        """From those of this worker's micro-batches."""
        own = self._leaves_of[self._group.rank]
        if not self._bitwise:
            return [sum(counts)] * len(own)
        return [sum(counts[one.start - own.start :][: one.width]) for one in subtrees(own)]

    def install_gradients(self, used: Sequence[bool]) -> None:
        for parameter, is_used in zip(self._parameters, used, strict=True):
            if is_used and id(parameter) in self._sums:
                parameter.grad = as_gradient_of(parameter, self._sums[id(parameter)])

    def install(self, used: Sequence[bool]) -> None:
        """The buffers alone: the update has been made by now."""
        self._buffers.take_shared()
        if self._statistics_sum:
            self._statistics.install(self._statistics_sum[0])

    def discard(self) -> None:
        self._sums, self._statistics_sum, self._tree = {}, (), PartialSums()
        if self._statistics_tree:
            self._statistics_tree.discard()

    def _add_leaf(self, number: int) -> None:
        self._tree.add(Subtree(number, 1), gradients_of(self._parameters))
        for index, parameter in enumerate(self._parameters):
            self._used[index] |= parameter.grad is not None
            parameter.grad = None

    def _sum_on_first_holders(self, own: list[Vector], firsts: Sequence[int], sums: Mapping[int, torch.Tensor]) -> None:
        group, theirs = self._group, [subtrees(leaves) for leaves in self._leaves_of]
        order = [subtree for one in theirs for subtree in one]
        mine = [index for index, first in enumerate(firsts) if first == group.rank]
        scales = {index: self.scale_of(self._parameters[index]).reshape(-1) for index in mine if self.scale_of}
        squares = torch.zeros(len(order), dtype=torch.float64, device=self._device)
        for dtype, windows in self._rounds(firsts):
            lengths = [sum(end - start for _, start, end in window) for window in windows]
            window, length = windows[group.rank], lengths[group.rank]
            pieces = [vector[index][start:end] for one in windows for vector in own for index, start, end in one]
            outgoing = torch.cat(pieces) if pieces else torch.empty(0, dtype=dtype, device=self._device)
            rows = outgoing.new_empty(len(order), length)
            sizes_to, sizes_from = [len(own) * each for each in lengths], [len(one) * length for one in theirs]
            group.start_all_to_all(outgoing, rows.view(-1), sizes_to, sizes_from)
            group.wait()
            if not length:
                continue
            if scales:
                scale = torch.cat([scales[index][start:end] for index, start, end in window])
                squares += torch.linalg.vector_norm(rows * scale, dim=1).double().square()
            for subtree, row in zip(order, rows, strict=True):
                self._tree.add(subtree, [row])
            parts = self._tree.root()[0].split([end - start for _, start, end in window])
            for (index, start, end), part in zip(window, parts, strict=True):
                sums[index][start:end].copy_(part)
        self.squares = squares.tolist() if self.scale_of else []

    def _rounds(self, firsts: Sequence[int]) -> Iterator[tuple[torch.dtype, list[Window]]]:
        """In each, every rank sums one window of its parameters."""
        lengths: dict[torch.dtype, list[dict[int, int]]] = defaultdict(lambda: [{} for _ in range(self._group.size)])
        for index, parameter in enumerate(self._parameters):
            lengths[parameter.dtype][firsts[index]][index] = parameter.numel()
        for dtype, by_rank in lengths.items():
            width = max(2**16, _BYTES_AT_ONCE // self._group.size // dtype.itemsize)
            windows = [_windows(own, width) for own in by_rank]
            for turn in range(max(map(len, windows))):
                yield dtype, [own[turn] if turn < len(own) else [] for own in windows]


def _windows(lengths: Mapping[int, int], width: int) -> list[Window]:
    windows: list[Window] = []
    room = 0
    for index, length in lengths.items():
        start = 0
        while start < length:
            if not room:
                windows.append([])
                room = width
            end = min(length, start + room)
            windows[-1].append((index, start, end))
            start, room = end, room - (end - start)
    return windows
