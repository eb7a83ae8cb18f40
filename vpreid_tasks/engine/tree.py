"""Prompts as a prefix tree of segments, split into groups whose image features fit a memory budget."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from vpreid_tasks.engine.chat import ImageSource
from vpreid_tasks.engine.memory import batch_by_cost

Integers = NDArray[np.int64]


@dataclass(eq=False, slots=True)
class Segment:
    """A run of text, or one image. Equal segments are one object. An image's arrays are set when it is encoded."""

    length: int  # An estimate until an image is encoded.
    token_ids: Integers
    position_ids: Integers  # Position rows by tokens, relative to the first token.
    position_advance: Integers  # By row. With M-RoPE, text resumes after an image's largest position.
    image: ImageSource | None = None
    features: Tensor | None = None  # Image tokens by feature layers by hidden size.
    use_count: int = 0  # Prompts that still need `features`.


@dataclass(eq=False, slots=True)
class Node:
    """Consecutive segments that all the prompts below this node share."""

    parent: "Node | None"
    segments: Sequence[Segment]
    prompt_indices: Sequence[int]  # The prompts that end here.
    prompt_count: int  # The prompts that end here or below.
    # Set by `FeatureCache.prepare_node`.
    length: int = 0
    prefix_length: int = 0
    start_positions: Any = None  # For each segment, then for the next node.

    def list_ancestors(self) -> list["Node"]:
        """Return the nodes from the root down to the parent."""
        ancestors, node = [], self.parent
        while node is not None:
            ancestors.append(node)
            node = node.parent
        return ancestors[::-1]


def split_queries[Image](
    images: Sequence[tuple[Image, ...]], indices: Iterable[int], get_cost: Callable[[Image], int], max_cost: int
) -> Iterator[list[int]]:
    """Group prompts so that their query images, meaning all but the last of each prompt, fit `max_cost`."""
    return _group_by_images(images, indices, slice(-1), get_cost, max_cost)


def split_gallery[Image](
    images: Sequence[tuple[Image, ...]], indices: Iterable[int], get_cost: Callable[[Image], int], max_cost: int
) -> Iterator[list[int]]:
    """Group prompts so that their last images fit `max_cost`.

    All queries run over one gallery slice before the next slice is encoded, so no image is encoded twice.
    """
    return _group_by_images(images, indices, slice(-1, None), get_cost, max_cost)


def _group_by_images[Image](
    images: Sequence[tuple[Image, ...]],
    indices: Iterable[int],
    selection: slice,
    get_cost: Callable[[Image], int],
    max_cost: int,
) -> Iterator[list[int]]:
    groups: dict[tuple[Image, ...], list[int]] = {}
    for index in indices:
        groups.setdefault(images[index][selection], []).append(index)
    for keys in batch_by_cost(groups, lambda key: sum(map(get_cost, key)), max_cost):
        yield [index for key in keys for index in groups[key]]


def build_prefix_tree(
    prompts: Sequence[tuple[Segment, ...]], indices: Sequence[int], get_text_segment: Callable[[Integers], Segment]
) -> list[Node]:
    """Return the nodes in depth-first order, so that only one path's keys and values are cached at a time."""
    nodes: list[Node] = []

    def add_children(parent: Node | None, groups: Iterable[list[int]], depth: int, shared_length: int) -> None:
        children = []
        for group in groups:
            segments, end = prompts[group[0]], depth + 1
            subgroups: dict[Segment | None, list[int]] = {}
            if len(group) == 1:
                end = len(segments)
            else:
                while len(subgroups := _group_by_segment(prompts, group, end)) == 1 and None not in subgroups:
                    end += 1
            segments = segments[depth:end]
            if shared_length:
                segments = (get_text_segment(segments[0].token_ids[shared_length:]), *segments[1:])
            node = Node(parent, segments, subgroups.pop(None, ()) if subgroups else group, len(group))
            children.append((sum([segment.length for segment in segments]), node, subgroups, end))
        # Neighbours of equal length share an attention call or a batch.
        children.sort(key=lambda child: child[0])
        for _, node, subgroups, end in children:
            nodes.append(node)
            if subgroups:
                common_ids = () if node.prompt_indices else _find_common_token_ids(subgroups)
                if len(common_ids):
                    node.segments = (*node.segments, get_text_segment(np.asarray(common_ids)))
                add_children(node, subgroups.values(), end, len(common_ids))

    add_children(None, _group_by_segment(prompts, indices, 0).values(), 0, 0)
    return nodes


def _group_by_segment(
    prompts: Sequence[tuple[Segment, ...]], indices: Sequence[int], depth: int
) -> dict[Segment | None, list[int]]:
    """The key None holds the prompts that end before `depth`."""
    groups: dict[Segment | None, list[int]] = {}
    for index in indices:
        segments = prompts[index]
        groups.setdefault(segments[depth] if depth < len(segments) else None, []).append(index)
    return groups


def _find_common_token_ids(segments: Iterable[Any]) -> Sequence[int]:
    """Return the leading tokens that all `segments` share, leaving each at least one."""
    segments = list(segments)
    if any(segment.image is not None for segment in segments):
        return ()
    max_length = min(segment.length for segment in segments) - 1
    token_ids = np.stack([segment.token_ids[:max_length] for segment in segments])
    return token_ids[0, : np.append((token_ids != token_ids[0]).any(axis=0), True).argmax()].tolist()
