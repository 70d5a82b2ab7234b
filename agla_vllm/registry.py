"""The registry of views and matchers. Their modules are imported on first use."""

import pkgutil
from typing import Any

# Maps a name to a `View` subclass, relative to `agla_vllm.matching.views`.
VIEWS = {
    "pixel": "masks.Pixel",
    "patch": "masks.Patch",
    "soft": "masks.Soft",
    "feature": "masks.Feature",
    "random": "masks.Random",
    "zoom": "crops.Zoom",
    "centre": "crops.Center",
    "noise": "noise.Noise",
}

# Maps a name to a `Matcher` subclass, relative to `agla_vllm.matching.matchers`, and its hub name.
MATCHERS = {
    "blip-large": ("blip.BlipItm", "Salesforce/blip-itm-large-coco"),
    "blip-base": ("blip.BlipItm", "Salesforce/blip-itm-base-coco"),
    "blip-vqa": ("blip.BlipVqa", "Salesforce/blip-vqa-base"),
    "siglip": ("siglip.Siglip", "google/siglip-base-patch16-224"),
    "siglip2": ("siglip.Siglip", "google/siglip2-base-patch16-224"),
}


def get_view_class(name: str) -> Any:
    return pkgutil.resolve_name(f"agla_vllm.matching.views.{VIEWS[name]}")


def get_matcher_class(name: str) -> Any:
    return pkgutil.resolve_name(f"agla_vllm.matching.matchers.{MATCHERS[name][0]}")
