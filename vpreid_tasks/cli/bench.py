import re
import shutil
import sys
from importlib.util import find_spec
from typing import Annotated

import typer

from vpreid_tasks.errors import VPReIDError

app = typer.Typer()


@app.command()
def bench(
    model: Annotated[
        list[str] | None, typer.Option(help="A checkpoint, random-qwen3-vl-2b or random-qwen3.5-0.8b.")
    ] = None,
    shape: Annotated[list[str] | None, typer.Option(help="images, text or mcq. Repeatable.")] = None,
    size: Annotated[list[str] | None, typer.Option(help="Queries by gallery, as 50x500. Repeatable.")] = None,
    crop: Annotated[list[str] | None, typer.Option(help="Width by height, by default 64x128. Repeatable.")] = None,
    repeats: Annotated[int, typer.Option(min=1, max=100)] = 2,
    model_args: Annotated[str, typer.Option("--model_args", help="For all contenders, as dtype=float32.")] = "",
    vllm_args: Annotated[str, typer.Option("--vllm_args", help="For vpreid_vllm only.")] = "",
    vllm_python: Annotated[str | None, typer.Option(help="A Python that has vLLM and vpreid, if not this one.")] = None,
) -> None:
    """Time the engine against a plain loop, vLLM and the matmul limit."""
    from vpreid_tasks.bench.cases import SHAPES
    from vpreid_tasks.bench.plan import BenchmarkPlan
    from vpreid_tasks.models import parse_model_args

    if unknown := sorted(set(shape or ()) - set(SHAPES)):
        raise VPReIDError(f"--shape {unknown[0]} is not a shape. Choose from {', '.join(SHAPES)}.")
    if vllm_python and not shutil.which(vllm_python):
        raise VPReIDError(f"--vllm-python {vllm_python} is not a program. Give the python of vLLM's environment.")
    plan = BenchmarkPlan(
        shapes=[name for name in SHAPES if not shape or name in shape],
        sizes=[_parse_size("--size", text) for text in size or ()],
        crop_sizes=[_parse_size("--crop", text) for text in crop or ["64x128"]],
        repeat_count=repeats,
        arguments=parse_model_args(model_args),
        vllm_arguments=parse_model_args(vllm_args),
        vllm_python=vllm_python or (sys.executable if find_spec("vllm") else None),
    )
    for table in plan.run_models(model or ()):
        print(table, end="\n\n", flush=True)


def _parse_size(option: str, text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d{0,3})[xX]([1-9]\d{0,3})", text)):
        raise VPReIDError(f"{option} {text} is not valid. Give two numbers from 1 to 9999, as in 50x500.")
    return int(match[1]), int(match[2])
