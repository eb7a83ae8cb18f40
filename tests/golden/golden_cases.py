"""The inputs from which commit 9c139a8 wrote the files under `v1/`. Changing one invalidates those files."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pathlib import Path

import numpy as np
from PIL import Image

GOLDEN_DIRECTORY = Path(__file__).parent / "v1"
ROOT_PLACEHOLDER = "@ROOT@"  # Replaces the absolute path of the workspace in stored files.
SMALL_TASKS = ["vpreid_qgm_small", "vpreid_mcq_small"]
SAMPLING_TASKS = [
    *(f"vpreid_{scheme}_{name}" for scheme in ("mcq", "qgm", "full") for name in ("site", "site_text")),
    "vpreid_qgm_site_gray",
    "vpreid_mcq_site_circular",
    "vpreid_video",
]
OPEN_WEIGHTS = "pretrained=@ROOT@/checkpoints/{},dtype=float32"

# Case name: (--model, --model_args, --tasks).
RUNS = {
    "mock": ("vpreid", "card=@ROOT@/card.yaml,trust_card=true", SAMPLING_TASKS),
    "mock_embed": ("vpreid", "card=mock-embed", ["vpreid_full_small", "vpreid_full_site_text"]),
    "hf_engine": ("hf", OPEN_WEIGHTS.format("qwen3") + ",device=cpu", SMALL_TASKS),
    "hf_plain": ("hf", OPEN_WEIGHTS.format("qwen3") + ",device=cpu,engine=false", SMALL_TASKS),
    "hf_without_adapter": ("hf", OPEN_WEIGHTS.format("llava") + ",device=cpu", SMALL_TASKS),
    "vllm": ("vpreid_vllm", OPEN_WEIGHTS.format("qwen3"), SMALL_TASKS),
    "embed": ("vpreid_embed", "pretrained=@ROOT@/checkpoints/dinov2,device=cpu", SMALL_TASKS),
    "embed_entry": (
        "vpreid_embed",
        "pretrained=@ROOT@/checkpoints/weights.txt,entry=@ROOT@/entry/encoder.py:load,size=16x8,mean=0.5,std=0.5",
        SMALL_TASKS,
    ),
    "openai": ("vpreid_openai", "model=gpt-4o,max_cost=inf", SMALL_TASKS),
    "gemini": ("vpreid_gemini", "model=gemini-2.0-flash,scoring=text,max_cost=inf", SMALL_TASKS),
}


def draw_image(path, seed):
    """Write an uncompressed BMP, whose bytes do not depend on an encoder's version."""
    path.parent.mkdir(parents=True, exist_ok=True)
    values = (np.arange(16 * 8 * 3) * (2 * seed + 1) + seed // 128) % 256
    Image.fromarray(values.reshape(16, 8, 3).astype(np.uint8)).save(path)


def draw_images(root):
    """Write every image that the golden tasks read, and return the crops' (name, identity, camera) by task."""
    crops = {"site": [], "small": []}
    for identity in range(10):
        for index in range(4):
            # Identities 8 and 9 have cameras of their own, so their MCQ negatives come from the fallback.
            camera = (identity + index) % 3 if identity < 8 else identity * 4 + index
            crops["site"].append((f"{identity}_{index}.bmp", f"person{identity}", f"c{camera}"))
    crops["small"] = [crop for crop in crops["site"] if crop[0][0] < "4" and crop[0][2] < "2"]
    for seed, (name, _, _) in enumerate(crops["site"]):
        draw_image(root / "crops" / name, seed)
    for index in range(12):
        draw_image(root / "data" / "vpreid_video" / "frames" / f"{index}.bmp", 100 + index)
    return crops


def pin_library_versions(monkeypatch, directory):
    """Fix the library versions that store keys contain, so that an upgrade does not fail these tests."""
    metadata_path = directory / "transformers-5.27.1.dist-info" / "METADATA"
    metadata_path.parent.mkdir(parents=True)
    metadata_path.write_text("Metadata-Version: 2.1\nName: transformers\nVersion: 5.27.1\n")
    monkeypatch.syspath_prepend(directory)
    vllm = module_from_spec(ModuleSpec("vllm", None))
    vllm.__version__ = "0.32.0"
    monkeypatch.setitem(sys.modules, "vllm", vllm)


def run_case(name, root):
    """Run one entry of `RUNS` through lmms-eval, and return the path of its record."""
    from lmms_eval.evaluator import simple_evaluate
    from lmms_eval.tasks import TaskManager

    import vpreid_tasks

    model, model_args, tasks = RUNS[name]
    include_paths = [str(Path(vpreid_tasks.__file__).parent / "tasks"), str(root / "tasks")]
    existing_paths = set(root.glob("cache/runs/*.json"))
    simple_evaluate(
        model=model,
        model_args=model_args.replace(ROOT_PLACEHOLDER, str(root)),
        tasks=tasks,
        task_manager=TaskManager(include_path=include_paths, include_defaults=False),
        bootstrap_iters=0,
    )
    (record_path,) = set(root.glob("cache/runs/*.json")) - existing_paths
    return record_path


def build_batch_prompts(root):
    """Return the prompts of the golden batch job."""
    from vpreid_tasks.images import Picture

    query = Picture(root / "crops" / "0_0.bmp")
    return [("Same?", query, Picture(root / "crops" / "1_0.bmp", gray=gray)) for gray in (False, True)]
