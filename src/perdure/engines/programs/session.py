"""What is remembered of a program between its processes."""

from perdure.core.engine_state import EngineState


class Session(EngineState):
    session: str | None = None  # the program's own id for it
    owner: str | None = None  # the task that began it; a follow-up works on a copy
    told: int = 0  # how many messages of the conversation the program has had
    spent: tuple[int, int, float | None] = (0, 0, None)  # input tokens, output tokens and dollars, as in `Usage`
    answer: str | None = None
