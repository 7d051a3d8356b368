"""The checks that take a whole group: its workers hold the same state, and a joiner computes what they do."""

import functools
import json
import math
import operator
from collections import Counter
from collections.abc import Mapping, Sequence

import torch

from steadystep.contract.messages import MAX_TEXT, Divergence, Report
from steadystep.training.base.errors import GroupBroken, Refusal, TurnedAway
from steadystep.training.checks.digests import Digests
from steadystep.training.checks.hangs import HangWatch, Stage
from steadystep.training.checks.probe import MOST_SAMPLES, Prober, difference
from steadystep.training.comm.group import Group
from steadystep.training.comm.intent import Action, declare
from steadystep.training.comm.vote import digests_agree
from steadystep.training.elastic.context import RunContext
from steadystep.training.link.reporter import Reporter
from steadystep.training.state.findings import Probe

_REPEATS = 3  # a script that flips a coin of its own may agree with itself once or twice by chance
_PROBES_IN_A_STEP = 4
_MOST_RETURNS = 10  # to one verified state
_ADVICE = (
    "Every worker must run the same code on the same data, and a variable that changes during training belongs in "
    "`state`. If neither is the cause, suspect its device."
)
_SHARDING_ADVICE = (
    " Under sharding, the optimizer must also update each parameter from its own gradient and state alone, and draw no "
    "random numbers."
)


class Verifier:
    def __init__(self, context: RunContext, reporter: Reporter, prober: Prober, watch: HangWatch) -> None:
        self._options, self._state, limit = (
            context.options,
            context.state,
            context.options.experiment.max_micro_batch_size,
        )
        self._samples = min(MOST_SAMPLES, context.timeline.batch, limit or MOST_SAMPLES)
        self._reporter, self._link, self._prober, self._watch = reporter, reporter.link, prober, watch
        self._batch, self._length = context.timeline.batch, context.timeline.samples
        self._joined_late = False  # so it has not run every step's body
        self.digests = Digests(context.state)
        self._differing: Group | None = None  # under Warn: its states would differ at every later step

    def compares_in(self, group: Group) -> bool:
        has_replicas = group.size > 1 and self._options.sharding != "Full"
        return self._options.verifies and has_replicas and group is not self._differing

    def states_agree(self, group: Group, *, between_steps: bool) -> bool:
        """Collective. Compares the whole state. If False, it has been told, and the job must go back."""
        if self.compares_in(group):
            with self._watch.during(Stage.AWAITING_BODIES, self._state.step, group):
                declare(group, Action.VERIFY, self._state.step)
            parts, tolerance = self.digests.parts, self.digests.tolerance
            rows = group.gather(torch.tensor([self.digests.of_part(part) for part in parts], dtype=torch.float64))
            agree = [digests_agree(own, tolerance) for own in rows.T.tolist()]
            if self._state.is_sharded:
                held = group.gather(torch.tensor([self.digests.of_held(part) for part in parts])).T.tolist()
                agree = [one and not functools.reduce(operator.xor, own) for one, own in zip(agree, held, strict=True)]
            odd = [part for part, is_alike in zip(parts, agree, strict=True) if not is_alike]
            if odd:
                own = json.dumps(self.digests.by_tensor([name for part in odd for name in part]))
                self._tell_of_divergence([json.loads(text) for text in group.gather_bytes(own.encode())], group.rank)
                if self._options.enforces:
                    return False
                self._differing = group
            elif between_steps:
                self._compare_losses(group)
        self._state.findings.verified_step = self._state.step
        return True

    def probe_for_checkpoint(self, group: Group, *, alone: bool = False) -> None:
        """Leaves in the state what a resume must reproduce. Collective, unless `alone`."""
        findings, collective = self._state.findings, self._prober.collective
        takes_part = not collective if alone else collective or group.rank == 0
        if self._probes and takes_part and not (findings.probe and findings.probe.step == self._state.step):
            findings.probe = self._probe(group)

    def warm_up(self) -> None:
        """A first probe is slow, and the job would wait for it."""
        self._prober.probe(self._samples, self._length)

    def begin_run(self) -> None:
        """On the worker that has just loaded the state, or has none to load."""
        findings = self._state.findings
        findings.verified_step = self._state.step
        findings.probe_samples = findings.probe_samples or self._samples

    def prove(
        self, group: Group, source: int, joiners: Sequence[int], *, loaded: bool, went_back: bool, preloaded: bool
    ) -> None:
        """Collective. The joiners must agree with the source; and it with a state that it has `loaded`.

        Raises TurnedAway on a joiner that differs, and GroupBroken on the others.
        """
        self._joined_late |= group.rank in joiners and not loaded
        stored = self._state.findings.probe
        expected = stored if loaded and stored and stored.step == self._state.step else None
        if not self._probes or not (joiners or loaded):
            return
        if preloaded and not loaded and self._agree_on_fewer(group, source, joiners):
            return
        own = self._probe(group) if self._prober.collective or group.rank in (source, *joiners) else None
        probes = self._gather(group, own)
        odd = {rank: text for rank in joiners if (text := difference(probes[source], probes[rank]))}
        changed = expected and difference(expected, probes[source])
        halves = None
        if loaded and not self._state.step and not self._options.experiment.bitwise and probes[source].samples > 1:
            halves = (
                self._prober.whole_and_halves(probes[source].samples)
                if self._prober.collective or group.rank == source
                else None
            )
        if loaded:
            self._state.findings.probe = probes[source]
        is_suspect = torch.tensor([bool(odd or changed or halves)])
        if not group.gather(is_suspect).any() or not self._is_repeatable(group, source, probes[source]):
            return
        if changed and went_back:
            raise Refusal(
                f"The job has gone back to step {self._state.step}, but the script has not: {changed}. A variable "
                "that changes during training belongs in `state`."
            )
        if group.rank == source and changed:
            self._tell_of_change(changed)
        if group.rank == source and halves:
            self._tell_of_split(*halves)
        if odd:
            self._turn_away(group.rank, source, odd)

    @property
    def _probes(self) -> bool:
        return self._options.verifies and self._state.findings.repeatable

    def _agree_on_fewer(self, group: Group, source: int, joiners: Sequence[int]) -> bool:
        """Collective. A probe is most of a preloaded joiner's pause, so it is kept to a small part of a step."""
        samples = max(1, self._batch // group.size // _PROBES_IN_A_STEP)
        if samples >= self._state.findings.probe_samples:
            return False
        probes = self._gather(group, self._probe(group, samples) if group.rank in (source, *joiners) else None)
        # Too few for the script, as for BatchNorm or in-batch negatives, give an error or no gradient.
        says_enough = all(one.gradient and math.isfinite(one.gradient) for one in probes.values())
        return says_enough and not any(difference(probes[source], probes[rank]) for rank in joiners)

    def _probe(self, group: Group, samples: int = 0) -> Probe:
        with self._watch.during(Stage.COMPUTING, self._state.step + 1, group):
            return self._prober.probe(samples or self._state.findings.probe_samples, self._length)

    def _gather(self, group: Group, own: Probe | None) -> dict[int, Probe]:
        with self._watch.during(Stage.AWAITING_GRADIENTS, self._state.step + 1, group):
            texts = group.gather_bytes(own.model_dump_json().encode() if own else b"")
        return {rank: Probe.model_validate_json(text) for rank, text in enumerate(texts) if text}

    def _compare_losses(self, group: Group) -> None:
        """A variable that was right when a worker joined may have gone its own way since."""
        findings = self._state.findings
        if not self._probes or self._prober.collective or findings.losses_differ:
            return
        for _ in range(2):  # a passing fault vanishes
            probes = self._gather(group, self._probe(group))
            findings.probe = probes[0]
            odd = {rank: text for rank, one in probes.items() if not one.error and (text := difference(probes[0], one))}
            if not odd:
                return
        if not self._is_repeatable(group, 0, probes[0]):
            return
        problem = _describe_odd_one(min(odd), 0, self._state.step, odd)
        if group.gather(torch.tensor([self._joined_late])).any() and self._options.enforces:
            raise Refusal(f"{problem} All agreed when they joined, so the last steps are in doubt. {_ADVICE}")
        findings.losses_differ = True
        if group.rank == 0:
            self._reporter.warn("LossesDiffer", f"{problem} So the result depends on the job's size. {_ADVICE}")

    def _is_repeatable(self, group: Group, source: int, first: Probe) -> bool:
        self._prober.forget()
        repeats = (
            [self._probe(group) for _ in range(_REPEATS)] if self._prober.collective or group.rank == source else []
        )
        agrees = group.gather(torch.tensor([not any(difference(first, again) for again in repeats)]))[source]
        self._state.findings.repeatable = bool(agrees)
        if not agrees and group.rank == source:
            self._reporter.warn(
                "NotRepeatable",
                "The script gives two results for the same samples, as with a random generator of its own. So its "
                "result depends on the job's size, and joiners and resumes cannot be checked. Draw from the global "
                "generators of torch, numpy or random, which are seeded for each step.",
            )
        return bool(agrees)

    def _turn_away(self, rank: int, source: int, odd: Mapping[int, str]) -> None:
        problem = _describe_odd_one(rank if rank in odd else min(odd), source, self._state.step, odd)
        if self._options.enforces:
            raise TurnedAway(f"{problem} {_ADVICE}") if rank in odd else GroupBroken(problem)
        if rank == source:
            self._reporter.warn("JoinerDiffers", f"{problem} It joins even so, as verification is Warn. {_ADVICE}")

    def _tell_of_change(self, what: str) -> None:
        message = (
            f"The script does not compute what it did when step {self._state.step} was saved: {what}. Unless you have "
            "changed it on purpose, the run is no longer the same experiment. A variable that changes during training "
            "belongs in `state`."
        )
        self._reporter.warn("ResumeDiffers", message)
        self._link.update(Report(resume_differs=message[:MAX_TEXT]))

    def _tell_of_split(self, whole: float, halves: float) -> None:
        self._reporter.warn_once(
            "LossDependsOnSplit",
            f"The loss of a few samples is {whole:.6g} together, but {halves:.6g} in two halves. So the result "
            "depends on how a step is split between workers. If the loss is a mean over tokens, return (sum, count). "
            "If it compares samples, as with in-batch negatives, give run.train an `encode`, so that it sees the whole "
            "step; or set reproducibility to Bitwise, which fixes the micro-batches.",
        )

    def _tell_of_divergence(self, everyone: Sequence[Mapping[str, float]], rank: int) -> None:
        tensor, odd, is_outvoted = _odd_ones(everyone, self.digests.tolerance, sharded=self._state.is_sharded)
        step, verified, before = self._state.step, self._state.findings.verified_step, self._link.report.divergence
        workers = " and ".join(f"worker {one}" for one in odd[:8])
        problem = f"After step {step}, {tensor} " + (
            f"on {workers} differs from the others'" if is_outvoted else f"differs between {workers}"
        )
        if not self._options.enforces:
            if rank == 0:
                self._reporter.warn_once("ReplicasDiffer", f"{problem}. Training goes on, as verification is Warn.")
            return
        times = before.times + 1 if before and before.verified_step == verified else 1
        if before and ((before.step, before.tensor) == (step, tensor) or times > _MOST_RETURNS):
            raise Refusal(
                f"{problem}, and did so again when the steps were repeated. So the script itself causes it: every "
                "worker must change the model and the optimizer alike, whatever its rank and is_main."
                + (_SHARDING_ADVICE if self._state.is_sharded else "")
            )
        divergence = Divergence(step=step, tensor=tensor[:MAX_TEXT], verified_step=verified, times=times)
        outvoted = self._link.report.outvoted + (is_outvoted and rank in odd)
        self._link.update(Report(divergence=divergence, outvoted=outvoted))
        if rank == 0:
            self._reporter.warn("ReplicasDiffer", f"{problem}. The job goes back to its last verified state.")


def _describe_odd_one(rank: int, source: int, step: int, odd: Mapping[int, str]) -> str:
    return f"Worker {rank} does not compute what worker {source} does after step {step}: {odd[rank]}."


def _odd_ones(
    everyone: Sequence[Mapping[str, float]], tolerance: float, *, sharded: bool
) -> tuple[str, list[int], bool]:
    """The first tensor that differs, and who is outside its majority. With none: one of each side, and False."""
    digests = {
        name: {rank: own.get(name, 1e300) for rank, own in enumerate(everyone) if name in own or not sharded}
        for name in dict.fromkeys(name for own in everyone for name in own)
    }
    differing = [name for name, own in digests.items() if not digests_agree(list(own.values()), tolerance)]
    if sharded:  # a holder's bad state spoils the weights of all that it sends them to, who would outvote the other
        differing.sort(key=lambda name: len(digests[name]))
    values = digests[tensor := next(iter(differing or digests))]
    sides = {
        rank: next(first for first, other in values.items() if digests_agree((other, own), tolerance))
        for rank, own in values.items()
    }
    side, votes = Counter(sides.values()).most_common(1)[0]
    if 2 * votes > len(sides):
        return tensor, [rank for rank, own in sides.items() if own != side], True
    return tensor, sorted(set(sides.values())), False
