"""The one table of stored formats: each one's current version, and the migrations from its earlier shapes.

A writer stores `FORMAT.version`. A reader calls `upgraded`, and then needs to know only today's shape.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

State = dict[str, Any]

# A Muon state's "layout", if it lists the parameters by position alone, in the order of `optim/roles_v1.py`.
POSITIONAL_LAYOUT = "positional"
_WARMED_UP = 2**40  # Updates, after which an average's bias correction is exactly 1.


class Format(NamedTuple):
    name: str  # It begins an error message.
    version: int
    # Keys have been added without a new version, so each migration goes by the keys, and leaves today's shape as it is.
    migrations: tuple[Callable[[State], State], ...] = ()
    version_path: tuple[str, ...] = ("version",)
    # The error for a state without a version. Other formats may be torch's or another library's, which have none.
    if_unversioned: str | None = None


def check_version(kind: Format, state: Any, where: str = "") -> None:
    """Raise a ValueError if a newer surestep wrote the state. `where` follows the version in the message."""
    version = state
    for key in kind.version_path:
        version = version.get(key) if isinstance(version, dict) else None
    if kind.if_unversioned and not isinstance(version, int):
        raise ValueError(kind.if_unversioned)
    if version is not None and version > kind.version:
        raise ValueError(
            f"{kind.name} has format version {version}{where}, from a newer surestep. This one reads up to version "
            f"{kind.version}. Upgrade surestep."
        )


def upgraded(kind: Format, state: State, where: str = "") -> State:
    """Return the state in today's shape, or raise as `check_version` does. The input is not changed."""
    check_version(kind, state, where)
    for migrate in kind.migrations:
        state = migrate(state)
    return state


def _add_further_optimizers(checkpoint: State) -> State:
    """Version 1 has one optimizer."""
    if checkpoint["version"] > 1 and "further_optimizers" not in checkpoint:
        raise ValueError(
            "The checkpoint has version 2 or 3, but is incomplete or from a newer release. Upgrade surestep."
        )
    return {"further_optimizers": [], **checkpoint}


def _add_script_record(checkpoint: State) -> State:
    """Without a record of the script that wrote a checkpoint, the reader has to infer one from the live optimizers."""
    return {"configurations": {}, "flags": {}, **checkpoint}


def _add_update_count(state: State) -> State:
    """An average without a count had no bias correction, so it goes on as one that is fully warmed up."""
    average = state.get("average", {})
    return {"average": average, "average_state": {"version": 1, "updates": _WARMED_UP if average else 0}, **state}


def _add_validation_and_limits(run: State) -> State:
    position = {"opening": [], **run["position"]}
    return {"validation": {}, "limits": None, "went_back_to": None, **run, "position": position}


def _add_layout(muon: State) -> State:
    if any("decay_vectors" in group for group in muon.get("param_groups", ())):
        return muon
    return {"layout": POSITIONAL_LAYOUT, **muon}


def _add_decay_vectors(muon: State) -> State:
    """Before this option, weight decay applied to gains and biases too."""
    if "param_groups" not in muon:
        return muon
    return {**muon, "param_groups": [{"decay_vectors": True, **group} for group in muon["param_groups"]]}


def _drop_first_gradient_norm(solver: State) -> State:
    if "carry" not in solver:
        return solver
    return {**solver, "carry": {key: value for key, value in solver["carry"].items() if key != "first_steepness"}}


def _drop_tests_of_a_minimum(solver: State) -> State:
    """Version 1 had a test for each solver. One that was under way, or had given its verdict, is made afresh."""
    if solver.get("version") != 1:
        return solver
    limit = solver.get("limit", {})
    state = {key: value for key, value in solver.items() if key != "limit"}
    if "carry" in state:
        kept = ("loss", "crawled", "patience", "rescaled_at")
        state["carry"] = state["carry"] | {key: limit[key] for key in kept if key in limit}
    if "trust" in state:
        trust = {key: value for key, value in state["trust"].items() if key not in ("on_plateau", "first_extent")}
        state["trust"] = trust | {"resort": trust["resort"] > 0}
    first_loss = abs(limit.get("first_loss", state.get("last_loss", 0.0)))
    return state | {"version": 2, "stopping": {"first_loss": first_loss}}


def _drop_tape(solver: State) -> State:
    """Version 2 recorded other steps of the test of a minimum, so that test begins again."""
    if solver.get("version") != 2:
        return solver
    return solver | {"version": 3, "stopping": solver.get("stopping", {}) | {"tape": []}}


# A step's state dict, and the index of a sharded one. A writer states the oldest version that can hold the content:
# 2 for further optimizers, several schedulers or an average, and 3 if frozen weights are left out.
CHECKPOINT = Format(
    "The checkpoint",
    3,
    (_add_further_optimizers, _add_script_record),
    if_unversioned="This is not a surestep checkpoint: it has no format version. Write one with step.save().",
)
# The entries "average" and "average_state" of a checkpoint, of Lightning's callback state, or of `AVERAGE_FILE`.
AVERAGE = Format("The saved average", 1, (_add_update_count,), version_path=("average_state", "version"))
CONFIGURATION = Format("The checkpoint's record of its script", 1)  # Each of a checkpoint's "configurations".
RUN = Format("The run", 2, (_add_validation_and_limits,))  # A checkpoint's "run".
SPLITTING = Format("The checkpoint's record of its micro-batches", 1)  # Its "splitting".
LOSS_SCALE = Format("The loss scale's state", 1)

PARAMETER_GROUP = Format("The optimizer's state", 1, version_path=("format_version",))  # Of all but the solvers.
MUON = Format("Muon's state", 1, (_add_layout, _add_decay_vectors))  # Only its groups store a version.
# What a solver keeps under its first parameter.
SOLVER = Format("The solver's state", 3, (_drop_first_gradient_norm, _drop_tests_of_a_minimum, _drop_tape))

CALLBACK = Format("GuardCallback's saved state", 1)
CALLBACK_SCRIPT = Format("GuardCallback's record of its script", 1)
AVERAGE_FILE = Format("The average beside Trainer's checkpoint", 2)

LOG = Format("The log", 1)  # Each row.
DOCTOR = Format("The doctor's report", 1)
