"""Whether a checkpoint belongs to a fit, and if not, what differs."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple, NoReturn

from sparktrain.errors import ConfigurationError
from sparktrain.fingerprint.aspects import BUFFERS, NONE, UNTIL, VALIDATION, of_arrays
from sparktrain.fingerprint.describer import summary
from sparktrain.fit.spec import TrainingSpec
from sparktrain.state.training import TrainingState
from sparktrain.storage import migrations
from sparktrain.storage.checkpoint_format import Fingerprint, Saved, Tree, frozen_checksum
from sparktrain.storage.checkpoints import CheckpointStore

_FROZEN = "frozen weights"
_MOST_SHOWN = 3
# Under this name peft keeps the first values of a head that it trains, and those may be random.
_SPARE = ".original_module."


class Difference(NamedTuple):
    """The first place in an aspect where two fingerprints differ."""

    aspect: str
    path: tuple[str, ...]
    theirs: str
    ours: str

    def __str__(self) -> str:
        verb = "differ" if self.aspect.endswith("s") and self.aspect != "loss" else "differs"
        place = f" at {'.'.join(self.path)}" if self.path else ""
        pairs = enumerate(zip(self.theirs, self.ours, strict=False))
        start = max(0, next((at for at, (a, b) in pairs if a != b), 0) - 60)
        theirs, ours = (text[start : start + 140] for text in (self.theirs, self.ours))
        return f"Its {self.aspect} {verb}{place}: {theirs} there, and {ours} here."


class Comparison:
    """Holds a fit to the checkpoint that it found."""

    def __init__(self, store: CheckpointStore, saved: Saved) -> None:
        self._store, self._state = store, saved.snapshot.state
        self.stored = saved.fingerprint
        self._absent_frozen = saved.absent_frozen

    def check_start(self, ours: Fingerprint, spec: TrainingSpec, first: TrainingState) -> None:
        """Check what is known before any job. `first` is the state that the fit would start in."""
        self._require(differences(self.stored.outline, ours.outline))
        if self._absent_frozen and self._absent_frozen != frozen_checksum(first.frozen):
            raise ConfigurationError(
                f"{self._store.location} holds checkpoints of a fit with other frozen weights, "
                "which were not stored. Start from the same pretrained weights, and seed any that "
                "are random. Or use an empty folder."
            )
        if not self.stored.settings:
            ours = replace(ours, details=migrations.details_in_format_2(spec))
        self._require_details(self.stored.details, ours.details, but=BUFFERS)
        theirs = self._constants(spec, first)
        given = {BUFFERS: first.weights, _FROZEN: first.frozen}
        constants = {x: of_arrays({name: given[x][name] for name in theirs[x]}) for x in theirs}
        self._require_details(theirs, constants, "If they are random, seed them. ")

    def check_rows(self, ours: Fingerprint) -> None:
        self._require(differences(self.stored.outline, ours.outline))
        theirs = dict(self.stored.details)
        if theirs.get(VALIDATION) == NONE:  # then no score is compared with one of other rows
            del theirs[VALIDATION]
        self._require_details(theirs, ours.details, but=BUFFERS)

    def check_finished(self, ours: Fingerprint, step: int) -> None:
        """Check a fit that has nothing left to train, and would return the checkpoint's model."""
        if summary(ours.settings) in self.stored.earlier_settings:
            return  # a script of several stages is being run again
        changed = self.changed_settings(ours)
        if found := [one for one in changed if self._store.strict or one.aspect != UNTIL]:
            only_end = [one.aspect for one in found] == [UNTIL]
            self._refuse(
                f"a fit with other settings at step {step}, where this one would be finished",
                found,
                "Give each fit a folder of its own or, to train on from there, raise epochs= or "
                "change until=."
                + only_end
                * " To take its model as it is, use st.Checkpoint(path, strict=False).",
            )

    def changed_settings(self, ours: Fingerprint) -> list[Difference]:
        return differences(self.stored.settings, ours.settings)

    def _constants(self, spec: TrainingSpec, first: TrainingState) -> dict[str, dict[str, Tree]]:
        """The stored fit's buffers and frozen weights, but for those that it has changed."""
        state = spec.split_frozen(self._state)
        unchanged = state.frozen.keys() - state.weights
        frozen = {x: state.frozen[x] for x in first.frozen if x in unchanged and _SPARE not in x}
        began = self.stored.details.get(BUFFERS, {})
        assert isinstance(began, dict)
        now = of_arrays({x: state.weights[x] for x in began if x in first.weights})
        return {BUFFERS: {x: now[x] for x in now if now[x] == began[x]}, _FROZEN: of_arrays(frozen)}

    def _require(self, found: list[Difference]) -> None:
        if found:
            advice = "to start from an earlier model's weights, pass that model as initial=."
            self._refuse("checkpoints of another fit", found, f"Use an empty folder; {advice}")

    def _require_details(
        self, theirs: Mapping[str, Tree], ours: Mapping[str, Tree], advice: str = "", but: str = ""
    ) -> None:
        found = [one for one in differences(theirs, ours) if one.aspect != but]
        if found and self._store.strict:
            advice += "Use an empty folder or, if the change is meant, "
            advice += "st.Checkpoint(path, strict=False)."
            self._refuse("checkpoints of another fit", found, advice)

    def _refuse(self, what: str, found: list[Difference], advice: str) -> NoReturn:
        shown = " ".join(map(str, found[:_MOST_SHOWN]))
        raise ConfigurationError(f"{self._store.location} holds {what}. {shown} {advice}")


def differences(theirs: Mapping[str, Tree], ours: Mapping[str, Tree]) -> list[Difference]:
    """Compare the aspects that both have."""
    unlike = (x for x in ours if x in theirs and theirs[x] != ours[x])
    return [Difference(x, *next(_find_differences(theirs[x], ours[x], ()))) for x in unlike]


def _find_differences(
    theirs: Tree, ours: Tree, path: tuple[str, ...]
) -> Iterator[tuple[tuple[str, ...], str, str]]:
    if isinstance(theirs, dict) and isinstance(ours, dict):
        for name in ours | theirs:
            yield from _find_differences(
                theirs.get(name, "nothing"), ours.get(name, "nothing"), (*path, name)
            )
    elif theirs != ours:
        yield path, _title(theirs), _title(ours)


def _title(tree: Tree) -> str:
    if isinstance(tree, dict) and (name := tree.get("(type)", tree.get("name"))):
        return _title(name)
    return "a function" if isinstance(tree, dict) and "(code)" in tree else summary(tree)
