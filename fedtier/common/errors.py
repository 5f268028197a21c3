"""The failures that users are told about in words, without a traceback."""


class InputError(ValueError):
    """Settings, files or arguments that cannot be used. Each problem names its place and its remedy."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        if len(self.problems) == 1:
            return self.problems[0]
        return "\n  - ".join([f"{len(self.problems)} problems:", *self.problems])


class UnfitError(InputError):
    """Why a node cannot take part, in words that quote none of its rows and so may go to its parent."""


class RunError(RuntimeError):
    """The run cannot go on for a reason outside its input, such as a full disk. Its checkpoint is whole."""


class MalformedError(ValueError):
    """Bytes from another node that do not follow the protocol or do not fit the model."""
