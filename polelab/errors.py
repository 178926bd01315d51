"""The exception that the lab raises for a mistake that the user can correct."""


class LabError(ValueError):
    """An error whose message names the cause and the remedy. Scripts and commands show it without a traceback.

    The fields repeat the message's facts for programs and tests. Each is None where it does not apply.

    Attributes:
        code: A stable identifier of the error type, such as "invalid_value".
        parameter: The name of the setting, option or column that is wrong.
        value: The value that `parameter` had.
        line: The line or row number in the user's file.
    """

    def __init__(
        self,
        message: str,
        *,
        code: str | None = None,
        parameter: str | None = None,
        value: object = None,
        line: int | None = None,
    ) -> None:
        super().__init__(message)
        self.code = code
        self.parameter = parameter
        self.value = value
        self.line = line

    def _render_traceback_(self) -> list[str]:
        """Return what IPython and Jupyter show in place of a traceback."""
        return [f"Error: {self}"]
