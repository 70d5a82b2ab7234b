"""How a view reaches the model. The base class replaces each image by its view."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from PIL import Image
from vllm.config import ModelConfig

from agla_vllm.matching.relevance import Relevance
from agla_vllm.matching.views.base import View
from agla_vllm.multimodal.prompt import RenderedPrompt, SourcePrompt, set_modality_items


@dataclass(frozen=True)
class RenderTask:
    """The inputs from which one sibling's prompt is rendered."""

    source: SourcePrompt
    view: View
    matches: Iterator[tuple[Image.Image, Relevance]]  # One for each image and frame, in RGB.
    render: Callable[[Iterable[Image.Image]], RenderedPrompt]  # The source, with these images.


class ViewTransform:
    """Applies the views whose `target` is "image". Other targets have subclasses."""

    def __init__(self, model_config: ModelConfig) -> None:
        self.model_config = model_config

    def validate_model(self) -> None:
        """Raise OptionError if this model cannot take the view."""

    def validate_prompt(self, rendered: RenderedPrompt) -> None:
        """Raise OptionError if this primary's prompt cannot take the view."""

    def apply(self, task: RenderTask) -> RenderedPrompt:
        """Return the sibling's rendered prompt."""
        is_unchanged_flags: list[bool] = []
        visual_inputs = task.source.visual_inputs

        def make_view(match: tuple[Image.Image, Relevance], is_frame: bool) -> Image.Image:
            image, view = match[0], task.view.make(*match)
            is_unchanged_flags.append(view is image)
            # A video's frames must have one size, and a user's view may not.
            if is_frame and task.view.options.view_size is None and view.size != image.size:
                return view.resize(image.size, Image.Resampling.BICUBIC)
            return view

        rendered = task.render(map(make_view, task.matches, visual_inputs.is_frame_flags))
        # A view that equals its image takes its hash, to share its encoder output and KV blocks.
        for modality, flags_by_item in visual_inputs.group_by_item(is_unchanged_flags).items():
            view_hashes = rendered["mm_hashes"][modality]
            mm_hashes = [
                task.source.mm_hashes[modality][index] if all(flags) else view_hashes[index]
                for index, flags in enumerate(flags_by_item)
            ]
            set_modality_items(rendered, "mm_hashes", modality, mm_hashes)
        return rendered
