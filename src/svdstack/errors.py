"""The errors that a user can put right. Their messages are shown as they are."""


class InputError(ValueError):
    """A file, setting or argument cannot be used. The message says which, and what to do."""

    def _render_traceback_(self) -> list[str]:
        """IPython shows this in place of the frames, which are ours and not the user's."""
        return [f"{type(self).__name__}: {self}"]


class DivergenceError(InputError):
    """Training blew up. The message names the learning rate, if the model has one."""


class Interrupted(KeyboardInterrupt):
    """Ctrl-C, or a notebook's stop button, during a run."""

    def _render_traceback_(self) -> list[str]:
        return [f"KeyboardInterrupt: {self}"]
