"""The transform that applies each kind of view."""

from agla_vllm.matching.views.base import ViewTarget
from agla_vllm.multimodal.feature_mask import FeatureMaskTransform
from agla_vllm.multimodal.noise import NoiseTransform
from agla_vllm.multimodal.view_transform import ViewTransform

TRANSFORM_CLASSES: dict[ViewTarget, type[ViewTransform]] = {
    "image": ViewTransform,
    "pixel_values": NoiseTransform,
    "embeddings": FeatureMaskTransform,
}
