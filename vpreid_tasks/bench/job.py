"""The messages between `vpreid bench` and its worker processes."""

from typing import Literal

from pydantic import BaseModel

from vpreid_tasks.bench.cases import Case

Method = Literal["engine", "limit", "plain_path", "plain_loop", "vllm_best", "vllm_by_query", "host", "preprocessing"]


class BenchmarkJob(BaseModel):
    method: Method  # The engine's process also measures every method that needs no vLLM.
    arguments: dict[str, str]  # --model_args
    cases: list[Case]
    crop_sizes: list[tuple[int, int]]
    repeat_count: int


class Timing(BaseModel):
    method: Method
    case: Case
    seconds: float  # For the whole case, or for one image if `method` is preprocessing.
    is_extrapolated: bool = False  # Scaled up from the case's first prompts.
    margins: list[float] = []  # Of the case's first prompts.
    peak_flops: float | None = None
    execution_path: str | None = None
