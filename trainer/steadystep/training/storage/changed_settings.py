"""A checkpoint holds the optimizer's settings, which would win over those that a script has changed since."""

from collections.abc import Callable, Collection
from typing import Any

from steadystep.training.state.optimizer_settings import differing, settings_of
from steadystep.training.state.rescheduling import Rescheduler
from steadystep.training.state.training_state import Snapshot

Warn = Callable[[str, str], None]

_REASON = "OptimizerSettingsDiffer"


def take_up_settings(
    snapshot: Snapshot, script: Rescheduler, progress: float, warn: Warn, *, is_adaptive: bool
) -> None:
    """For a branch: what the script has changed is the script's, and what the source's loop has changed stays."""
    groups, changed, began = _groups(snapshot), _changed(snapshot, script), snapshot.get("first_settings")
    if len(groups) != len(script.first_settings):
        return  # loading will say that it does not fit
    saved = settings_of(groups)
    own: dict[str, Any] = {"optimizer": {"param_groups": list(groups)}}
    script.reschedule(own, progress)
    own_groups = own.pop("optimizer")["param_groups"]
    own_settings, scheduled = settings_of(own_groups), set[tuple[int, str]]()
    # A scheduler's own arguments may be new too. Under an adaptive batch, running it again is not exact.
    if script.has_scheduler and not script.follows_the_job and (not is_adaptive or _has_rate(changed)):
        snapshot["parts"] |= {name: state for name, state in own.items() if name in snapshot["parts"]}
        scheduled = differing(script.first_settings, own_settings) | {(number, "lr") for number in range(len(groups))}
    for number, key in changed | scheduled:
        groups[number][key] = own_groups[number][key]

    if began is None:
        if kept := {one for one in differing(saved, own_settings) - scheduled if one[1] != "lr"}:
            why = (
                "its checkpoint is of an earlier release, and does not say whether its loop or your script has changed"
            )
            warn(_REASON, f"The branch keeps its source's {_named(kept)}, as {why} that. Set it in the loop's body.")
    elif both := (changed & differing(began, saved) & differing(saved, own_settings)) - scheduled:
        warn(_REASON, f"The branch goes on with the script's {_named(both)}, which had changed while its source ran.")


def warn_of_kept_settings(snapshot: Snapshot, script: Rescheduler, warn: Warn) -> None:
    """For a resume, which stays the same experiment."""
    if kept := _changed(snapshot, script) & differing(settings_of(_groups(snapshot)), script.first_settings):
        advice = "To train with the script's, start a new job with spec.startFrom"
        warn(_REASON, f"The script has changed {_named(kept)}, but the run goes on with its checkpoint's. {advice}.")


def changes_a_rate(snapshot: Snapshot, script: Rescheduler) -> bool:
    return _has_rate(_changed(snapshot, script))


def _has_rate(settings: Collection[tuple[int, str]]) -> bool:
    return any(key == "lr" for _, key in settings)


def _changed(snapshot: Snapshot, script: Rescheduler) -> set[tuple[int, str]]:
    changed = differing(snapshot.get("first_settings") or [], script.first_settings)
    return {(number, key) for number, key in changed if key != "lr" or not script.follows_the_job}


def _groups(snapshot: Snapshot) -> list[dict[str, Any]]:
    groups: list[dict[str, Any]] = snapshot["parts"].get("optimizer", {}).get("param_groups", [])
    return groups


def _named(settings: Collection[tuple[int, str]]) -> str:
    return ", ".join(sorted({key for _, key in settings}))
