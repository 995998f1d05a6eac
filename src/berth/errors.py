"""Berth's faults. "Does not fit" is a result with a reason, never an exception."""


class BerthError(Exception):
    """A fault whose message is fit to show to a user as it is."""

    retryable: bool = False
    """Whether the same call may succeed later."""


class InputError(BerthError):
    """Bad input, with as much of its place as is known: the file, the object and the field."""

    def __init__(self, problem: str, *, file: str = "", subject: str = "", field: str = "") -> None:
        super().__init__(": ".join(part for part in (file, subject, field, problem) if part))
        self.problem = problem
        self.file = file
        self.subject = subject
        self.field = field

    def within(self, *, file: str = "", subject: str = "", field: str = "") -> "InputError":
        """Return this error with more of its place filled in; `field` is the enclosing field."""
        return InputError(
            self.problem,
            file=self.file or file,
            subject=self.subject or subject,
            field=".".join(part for part in (field, self.field) if part),
        )
