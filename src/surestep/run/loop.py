"""One `for` loop over a Run: what happens between two steps, and when the loop is left."""

import contextlib
import time
from collections.abc import Generator, Iterator
from typing import Any

from surestep.checkpoint.matching import State
from surestep.guard.guard import Guard
from surestep.plugins.step_logger import StepLogger
from surestep.run import resuming
from surestep.run.agreement import Agreement, Vote
from surestep.run.boundary import Boundary
from surestep.run.folder import claimed, has_best
from surestep.run.loaders import batch_checksum
from surestep.run.position import END, Position
from surestep.run.progress import Progress
from surestep.run.saving import Saver
from surestep.run.settings import Settings
from surestep.run.stopping import Interrupted, StopRequest, exit_for, raise_after_the_loop
from surestep.run.validation import agreed
from surestep.runtime.text import printable, warn
from surestep.saving.checkpointer import Checkpointer

_MOST_BATCHES_IN_A_STEP = 100_000


class Loop:
    """Yields a run's batches, and validates, saves and handles signals between them."""

    def __init__(self, settings: Settings, checkpointer: Checkpointer, position: Position | None) -> None:
        self._settings = settings
        self._checkpointer = checkpointer
        self._training = checkpointer.training
        self._link = checkpointer.link
        self.position = position
        self.can_go_on = False  # Whether a later loop can take the data from where this one left it.
        self._stop = StopRequest()
        self._progress = Progress(checkpointer.engine, is_shown=settings.shows_progress)
        self._handed_out = 0  # Batches since the last boundary between two steps.
        self._batch: Any = END  # Taken from the data, and not yet trained on.
        self._is_in_body = False
        self._may_save = True
        self._step_seconds = 0.0

    def batches(self) -> Generator[Any, None, None]:
        """Yield the batches. However the loop is left, save, and exit if a signal asked for that."""
        stop = self._stop
        try:
            with contextlib.ExitStack() as stack:
                self._start(stack)
                try:
                    yield from self._train()
                except BaseException:
                    self._leave()
                    raise
        except GeneratorExit:
            if stop.signal is not None and not stop.has_reached_user:
                raise_after_the_loop(exit_for(stop.signal))
            raise
        except Interrupted:
            pass
        except Exception as error:
            if stop.signal is None or not self._may_save:
                raise
            raise exit_for(stop.signal) from error  # The signal has killed the loader's workers too.
        if stop.signal is not None:
            raise exit_for(stop.signal)

    def _start(self, stack: contextlib.ExitStack) -> None:
        """Lock the folder, resume from it, and set up saving, signals and progress."""
        settings = self._settings
        training = self._training
        training.ranks.on_first(lambda: stack.enter_context(claimed(settings.folder)))
        start = resuming.start(settings, self._checkpointer, self.position)
        self.position = start.position
        self._position = start.position
        if start.has_loaded:
            self._progress.say(f"Resuming after step {training.steps}.")
        has_nothing_left = self._is_finished() or start.position.is_past(settings.epochs)
        # A later Run of the script wrote the checkpoint, so what the script does before that Run is in it already.
        self._is_outdated = start.has_loaded and has_nothing_left and start.limits != settings.limits
        self._link.stamp = None if self._is_outdated else start.stamp
        self._agreement = Agreement(self._link, training.ranks, self._stop)
        self._boundary = Boundary(training, start.position, settings.stateful)
        self._saver = Saver(settings, self._checkpointer, start, self._boundary)
        stack.callback(self._saver.writer.close)
        self._link.active = self._saver
        stack.callback(setattr, self._link, "active", None)
        stack.enter_context(self._stop.listening())
        stack.enter_context(self._progress.showing())

    def _is_finished(self) -> bool:
        has_all_steps = self._settings.steps is not None and self._training.steps >= self._settings.steps
        return has_all_steps or self._settings.validation.is_out_of_patience

    def _train(self) -> Iterator[Any]:
        training = self._training
        if self._is_outdated:
            return
        first_steps = training.steps
        unchecked = 2  # Before the first step, and after it, when the optimizer has its state.
        while self._take_batch():
            if not self._handed_out:
                if unchecked:
                    unchecked -= 1
                    with self._saving():
                        self._saver.refuse_unstorable()
                self._boundary.note_others()
            self._handed_out += 1
            began = time.monotonic()
            self._is_in_body = True
            yield self._batch
            self._is_in_body = False
            self._step_seconds = time.monotonic() - began
            self._batch = END
            if training.steps != self._boundary.steps:
                self._pass_boundary()
                self._progress.update(self._settings.steps, self._share())
            elif self._handed_out > _MOST_BATCHES_IN_A_STEP:
                raise RuntimeError("The loop takes batches but no steps. Step the object that was given to the Run.")
        self._finish(has_trained=training.steps != first_steps)

    def _pass_boundary(self, *, is_saved_now: bool = False) -> None:
        """Record that a step has ended, and make this the state that a save would store."""
        self._saver.has_unsaved_changes = True
        self._handed_out = 0
        self._boundary.note_place(is_saved_now=is_saved_now)

    def _vote(self, **own: int) -> Vote:
        """Agree with the other ranks on what comes next.

        A signal waits for the end of a step that takes several batches.
        """
        epochs = self._position.finished_epochs(has_taken=self._batch is not END)
        return self._agreement.stay(Vote(epochs=epochs, **own), may_stop=not self._handed_out)

    def _interruptible(self) -> contextlib.AbstractContextManager[None]:
        """Let a signal interrupt the block, unless other ranks may be waiting in a collective."""
        return self._stop.interrupting() if self._training.ranks.size == 1 else contextlib.nullcontext()

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        """Mark a block that saves. If it fails, leaving the loop does not try another save."""
        try:
            yield
        except Exception:
            self._may_save = False
            raise

    def _take_batch(self) -> bool:
        """Validate and save if it is time, and take the next batch. Return whether there is one."""
        saver = self._saver
        is_between_steps = not self._handed_out
        vote = self._vote(save=is_between_steps and saver.is_due(), failed=saver.writer.has_failed)
        if vote.failed:
            with self._saving():
                saver.writer.wait()
        if is_between_steps:
            self._validate_if_due(vote.epochs, has_taken=False)
            if self._is_finished():
                return False
        staged = self._stage(has_taken=False) if vote.save else None
        self.can_go_on = False
        with self._interruptible() if is_between_steps else contextlib.nullcontext():
            self._batch = self._position.take(self._settings.epochs)
        self.can_go_on = True
        vote = self._vote(ended=self._batch is END, goes_on=self._batch is not END)
        if vote.ended and vote.goes_on:
            warn("The ranks have different numbers of batches, so the run ends with the rank that has the fewest.")
        if staged is not None and not vote.ended:
            staged["run"]["next_batch"] = batch_checksum(self._batch)
            saver.write(staged)
        if vote.ended:
            self._drop_unfinished_step()
            self._pass_last_boundary()
        if not self._handed_out:  # Data without a length shows only now that its epoch is over.
            self._validate_if_due(vote.epochs, has_taken=not vote.ended)
        return not (vote.ended or self._is_finished())

    def _drop_unfinished_step(self) -> None:
        if self._handed_out and isinstance(self._settings.step, Guard) and self._training.step.is_open:
            warn("The run's last batches made no whole step, so their gradients are dropped.")
            self._settings.step.discard()

    def _pass_last_boundary(self) -> None:
        self._batch = END
        if self._handed_out or self._position.has_ended != self._boundary.place["has_ended"]:
            self._pass_boundary()

    def _stage(self, *, has_taken: bool) -> State:
        """Copy a checkpoint to host memory. `has_taken` says whether the next batch has been drawn already."""
        with self._saving():
            if not has_taken:
                self._boundary.note_place(is_saved_now=True)
            state = self._saver.stage()
            if not has_taken:  # A loader's live state moves with the next batch.
                self._boundary.place = {**self._boundary.place, "loader": state["run"]["position"]["loader"]}
            return state

    def _validate_if_due(self, epochs: int, *, has_taken: bool) -> None:
        if self._settings.validation.is_due(self._training.steps, epochs):
            self._validate(epochs, has_taken=has_taken)

    def _validate(self, epochs: int, *, has_taken: bool) -> None:
        """Validate, log the result, and save the checkpoint if it is the best so far."""
        training = self._training
        step = self._settings.step
        validation = self._settings.validation
        step.check()
        swaps = self._link.averaged_calls
        was_open = training.step.is_open
        try:
            with self._interruptible(), self._position.keeping_random_state():
                own = validation.measure(training.modules)
        finally:
            if isinstance(step, Guard) and training.step.is_open and not was_open:  # It ran the model with gradients.
                step.discard()
        metrics = agreed(self._agreement.gather(own))
        if self._checkpointer.engine.require_plugin(StepLogger).has_target:
            step.record(**{f"val_{name}": value for name, value in metrics.items()})
        self._saver.wait_for_writes()
        training.ranks.on_first(lambda: has_best(self._settings.folder))  # Or raises.
        self._saver.has_unsaved_changes = True
        is_best = validation.note(training.steps, epochs, metrics["loss"])
        self._progress.say(
            f"step {training.steps}, validation loss {metrics['loss']:.4g}{', the best so far' * is_best}"
        )
        if is_best:
            state = self._stage(has_taken=has_taken)
            state["is_validated_as_average"] = self._link.averaged_calls > swaps
            self._saver.write(state, as_best=True)

    def _share(self) -> float | None:
        """Return the fraction of the run that is done, if it is known."""
        settings = self._settings
        position = self._position
        shares = [self._training.steps / settings.steps] if settings.steps else []
        if settings.epochs and position.length:
            shares.append((position.epoch + position.batches / position.length) / settings.epochs)
        return min(max(shares), 1.0) if shares else None

    def _finish(self, *, has_trained: bool) -> None:
        """End a run that has reached its limit: validate if it never has, and write the last checkpoint."""
        validation = self._settings.validation
        has_taken = self._batch is not END
        # A run that has never validated would have no best checkpoint.
        if self._training.steps and validation.function is not None and validation.step is None:
            self._validate(self._position.finished_epochs(has_taken=has_taken), has_taken=has_taken)
        with self._saving():
            if self._saver.has_unsaved_changes:
                self._saver.write(self._stage(has_taken=has_taken), wait=True)
            self._saver.writer.wait()
        self._position.give_back(self._batch, self._boundary.place)
        if has_trained:
            self._progress.update(self._settings.steps, 1.0, is_last=True)
        if validation.is_out_of_patience:
            best = "" if validation.best is None else f" The best was at step {validation.best[0]}."
            self._progress.say(f"Stopped early after step {self._training.steps}: validation no longer improves.{best}")

    def _leave(self) -> None:
        """Save the last whole state. It raises nothing, so as not to hide the reason for leaving."""
        if self._stop.is_forked:
            return
        try:
            obstacle = self._save_on_leaving() if self._may_save else ""
        except Exception as error:
            obstacle = printable(str(error))
        if obstacle is not None:
            self._link.stamp = None  # Another loop starts from what is on disk.
        if obstacle:
            warn(f"The loop was left after step {self._training.steps}, which could not be saved. {obstacle}")
        elif obstacle is None and self._stop.signal is not None and self._link.stamp:
            folder = printable(str(self._settings.folder))
            self._progress.say(f"Stopped after step {self._training.steps}, and saved in {folder}.")

    def _save_on_leaving(self) -> str | None:
        """Save if all ranks are at one step. Otherwise return why that is not possible."""
        training = self._training
        saver = self._saver
        is_inconsistent = False
        if training.steps != self._boundary.steps:
            is_inconsistent = self._is_in_body and self._boundary.has_lagging_object()
            self._batch = END
            self._pass_boundary(is_saved_now=True)
        elif not (self._is_in_body and training.step.is_open):  # An open step has this batch's gradient.
            self._position.give_back(self._batch, self._boundary.place)
        is_inconsistent |= self._handed_out > 0 and not self._boundary.can_rewind(self._handed_out)
        vote = self._wait_for_other_ranks(is_inconsistent)
        if vote is None:
            return (
                "The other ranks did not leave it too. Make all ranks leave in the same place, after "
                "torch.distributed.barrier() if one of them is slow."
            )
        saver.writer.wait()
        if not vote.save:
            return None
        if vote.failed or vote.steps != -vote.minus_steps:
            return "It was left half-way: an object in `stateful`, or another rank, is not at the same step."
        saver.write(saver.stage(is_leaving=True, rewound=self._handed_out > 0), wait=True)
        self._validate_if_at_the_end(vote)
        return None

    def _validate_if_at_the_end(self, vote: Vote) -> None:
        """Run the last validation if the loop was left right after the last step.

        `zip(range(steps), run)` leaves the loop before the run sees its own end.
        """
        validation = self._settings.validation
        if vote.signal or vote.goes_on or validation.function is None:
            return
        if validation.step is None or validation.is_due(self._training.steps, vote.epochs):
            self._validate(vote.epochs, has_taken=False)
            self._saver.write(self._saver.stage(is_leaving=True), wait=True)

    def _wait_for_other_ranks(self, is_inconsistent: bool) -> Vote | None:
        steps = self._training.steps
        is_last = steps == self._settings.steps and self._is_in_body and not self._handed_out
        epochs = self._position.finished_epochs(has_taken=False)
        mine = Vote(save=self._saver.has_unsaved_changes, failed=is_inconsistent, epochs=epochs, goes_on=not is_last)
        return self._agreement.leave(mine._replace(steps=steps, minus_steps=-steps), self._step_seconds)
