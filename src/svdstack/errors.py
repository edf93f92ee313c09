"""The errors that a user can put right. Their messages are shown as they are."""


class InputError(ValueError):
    """A file, setting or argument cannot be used. The message says which, and what to do."""


class DivergenceError(InputError):
    """Training blew up. The message names the learning rate, if the model has one."""
