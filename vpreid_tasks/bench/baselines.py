"""Baselines that users would write without the engine. Each returns margins, or an empty list for MCQ."""

from collections.abc import Sequence
from typing import Any

import torch

from vpreid_tasks.engine.chat import ChatProcessor, get_images
from vpreid_tasks.engine.labels import LabelValidator
from vpreid_tasks.engine.reference import ReferenceRunner
from vpreid_tasks.prompts import Prompt


@torch.inference_mode()
def run_plain_loop(
    model: Any, chat: ChatProcessor, prompts: Sequence[Prompt], label_ids: Sequence[int], max_new_tokens: int
) -> list[float]:
    """One prompt at a time through the processor and the model. Without `label_ids`, it generates."""
    margins = []
    for prompt in prompts:
        inputs = chat.build_inputs([prompt]).to(model.device, dtype=model.dtype)
        if label_ids:
            yes, no = model(**inputs, use_cache=False, logits_to_keep=1).logits[0, -1, label_ids].tolist()
            margins.append(yes - no)
        else:
            model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)
    return margins


def run_plain_path(
    model: Any, chat: ChatProcessor, prompts: Sequence[Prompt], label_ids: Sequence[int], max_new_tokens: int
) -> list[float]:
    """What `engine=false` runs: whole prompts in batches."""
    runner = ReferenceRunner(model, chat)
    if not label_ids:
        list(runner.generate_replies(prompts, max_new_tokens))
        return []
    batches = runner.compute_margins(prompts, LabelValidator(chat.tokenizer, label_ids, 0, {}))
    return [margin for batch in batches for margin in batch.values()]


def run_vllm_call(
    llm: Any, chat: ChatProcessor, prompts: Sequence[Prompt], label_ids: Sequence[int], max_new_tokens: int
) -> list[float]:
    """One call for all the prompts, with each image opened once and left to vLLM's own caches."""
    from vllm import SamplingParams

    images = {image: image.load() for image in {image for prompt in prompts for image in get_images(prompt)}}
    requests = [
        {
            "prompt": chat.render_prompt(prompt),
            "multi_modal_data": {"image": [images[image] for image in get_images(prompt)]},
        }
        for prompt in prompts
    ]
    sampling = {"max_tokens": 1, "logprob_token_ids": list(label_ids)} if label_ids else {"max_tokens": max_new_tokens}
    outputs = llm.generate(requests, SamplingParams(temperature=0, **sampling), use_tqdm=False)
    logprobs = [output.outputs[0].logprobs[0] for output in outputs] if label_ids else []
    return [row[label_ids[0]].logprob - row[label_ids[1]].logprob for row in logprobs]
