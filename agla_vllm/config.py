"""Declares every option once. Flags, request keys, validation and the docs derive from it."""

import reprlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from agla_vllm.errors import StartupError
from agla_vllm.registry import MATCHERS, VIEWS

PLUGIN_NAME = "agla"
MAX_IMAGES = 1024  # vLLM decodes up to 768 frames of a video for the Qwen models.
NO_MATCHER = "none"


@dataclass(frozen=True)
class Method:
    """A way to combine the primary's and the sibling's logits."""

    get_weights: Callable[[float], tuple[float, float]]  # From alpha: the primary's, the sibling's.
    defaults: dict[str, Any] = field(default_factory=dict)  # Where they differ from the fields'.


METHODS = {
    "agla": Method(lambda alpha: (1.0, alpha)),
    "vcd": Method(
        lambda alpha: (1 + alpha, -alpha),
        {"alpha": 1.0, "beta": 0.1, "view": "noise", "matcher": NO_MATCHER},
    ),
    "view-only": Method(lambda alpha: (0.0, 1.0), {"beta": 0.0}),
}


class OptionError(StartupError, ValueError):
    """An option is unknown or has an invalid value."""

    def __init__(self, message: str, parameter: str | None = None) -> None:
        super().__init__(message)
        self.parameter = parameter


def _normalize_choice(value: object) -> str:
    return str(value).strip().lower()


def _get_method_defaults(method_name: object) -> dict[str, Any]:
    method = METHODS.get(_normalize_choice(method_name))
    return method.defaults if method else {}


_Choice = Annotated[
    str, BeforeValidator(lambda v: _normalize_choice(v) if isinstance(v, str) else v)
]


def _declare_option(default: Any, description: str, constraint: str, **limits: Any) -> Any:
    """Return a pydantic field. `constraint` states `limits` in words, after "must be"."""
    extra: dict[str, Any] = {"constraint": constraint}
    return Field(default, description=description, json_schema_extra=extra, **limits)


def _declare_choice(default: str, description: str, choices: Iterable[str]) -> Any:
    *others, last = choices
    pattern = f"^({'|'.join([*others, last])})$"
    return _declare_option(default, description, f"{', '.join(others)} or {last}", pattern=pattern)


class _Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def get_constraint_text(cls, name: str) -> str:
        extra = cls.model_fields[name].json_schema_extra
        assert isinstance(extra, dict)
        return str(extra["constraint"])

    @classmethod
    def get_help_text(cls, name: str, default: object = None) -> str:
        option = cls.model_fields[name]
        if option.default is False:  # A flag without a value.
            return str(option.description)
        default = option.default if default is None else default
        default = int(default) if isinstance(default, bool) else default
        suffix = "" if default is None else f" Default: {default}."
        return f"{option.description} Must be {cls.get_constraint_text(name)}.{suffix}"

    @classmethod
    def get_external_name(cls, name: str) -> str:
        """Return a field's name as a user writes it: a keyword, a flag or a request key."""
        return name

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Validate `values`. Raises OptionError for the first one that is unknown or invalid."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
        if name not in cls.model_fields:
            choices = ", ".join(cls.model_fields)
            raise OptionError(f"Unknown AGLA option {reprlib.repr(name)}; choose from {choices}")
        # A query is prompt text, which must not reach the log.
        got = "" if name == "query" else f", got {reprlib.repr(values[name])}"
        parameter = cls.get_external_name(name)
        raise OptionError(f"{parameter} must be {cls.get_constraint_text(name)}{got}", parameter)


class ViewOptions(_Options):
    """The options that determine a view."""

    view: _Choice = _declare_choice("pixel", "The sibling's version of each image.", VIEWS)
    ratio: float | None = _declare_option(
        None,
        "The fraction of the image to mask or crop away. If unset, the view chooses it.",
        "at least 0 and below 1",
        ge=0,
        lt=1,
    )
    view_size: int | None = _declare_option(
        None,
        "Resize the view to a square with this side. If unset, it keeps the image's size.",
        "an integer between 16 and 4096",
        ge=16,
        le=4096,
    )


class _MethodOptions(ViewOptions):
    """The options that a server sets and a request may override."""

    method: _Choice = _declare_choice(
        "agla", "How the two sets of logits are fused. It can change other defaults.", METHODS
    )
    alpha: float = _declare_option(
        2.0, "The weight of the sibling's logits.", "between 0 and 100", ge=0, le=100
    )
    beta: float = _declare_option(
        0.5,
        "The plausibility threshold: a candidate token has at least this fraction of the top-1 "
        "token's probability.",
        "between 0 and 1",
        ge=0,
        le=1,
    )
    pairing: _Choice = _declare_choice(
        "auto",
        "Start the sibling at the first step with several candidate tokens (lazy) or on arrival "
        "(eager). It changes speed, never the method.",
        ("auto", "lazy", "eager"),
    )

    @model_validator(mode="before")
    @classmethod
    def _apply_method_defaults(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        defaults = _get_method_defaults(values.get("method"))
        return {**{k: v for k, v in defaults.items() if k in cls.model_fields}, **values}

    @property
    def weights(self) -> tuple[float, float]:
        """The weights of the primary's logits and of the sibling's."""
        return METHODS[self.method].get_weights(self.alpha)


class RequestOptions(_MethodOptions):
    """One request's options."""

    agla: bool = _declare_option(
        True,
        "Whether AGLA applies to this request's images. Under --agla-opt-in it is 0 for a request "
        "that has no other agla key.",
        "0 or 1",
    )
    query: str | None = _declare_option(
        None,
        "The text that the matcher locates. If unset, it is selected from the messages, or is a "
        "raw prompt without its special tokens.",
        "text",
    )

    @classmethod
    def get_external_name(cls, name: str) -> str:
        return name if name == PLUGIN_NAME else f"{PLUGIN_NAME}_{name}"

    @staticmethod
    def filter_keys(values: Mapping[str, Any]) -> dict[str, Any]:
        """Return the items whose keys start with "agla", whether or not they are valid."""
        return {key: value for key, value in values.items() if _is_agla_key(key)}

    @classmethod
    def find_enabling_key(cls, extra_args: Mapping[str, Any]) -> str | None:
        """Return a key with which a request asks for AGLA, or None if it has none or `agla: 0`."""
        with suppress(OptionError):  # An invalid value does not turn it off.
            if not cls.parse({PLUGIN_NAME: extra_args.get(PLUGIN_NAME, True)}).agla:
                return None
        return next(filter(_is_agla_key, extra_args), None)


def _is_agla_key(key: object) -> bool:
    return _normalize_choice(key).startswith(PLUGIN_NAME)


class AglaConfig(_MethodOptions):
    """A server's options: `additional_config["agla"]`, which the flags fill."""

    opt_in: bool = _declare_option(
        False,
        "Apply AGLA only to requests that send agla: 1, another agla key, or X-AGLA: 1.",
        "0 or 1",
    )
    matcher: str = _declare_option(
        "blip-large",
        "The model that scores relevance.",
        f"{', '.join(MATCHERS)}, a hub name, a directory, a LAVIS .pth file or {NO_MATCHER}",
        min_length=1,
    )
    matcher_device: str | None = _declare_option(
        None,
        "The matcher's device. If unset, the model's first GPU, or on Ray a GPU if there is one.",
        "cpu, cuda or cuda:N",
        pattern=r"^(cpu|cuda(:\d+)?)$",
    )
    matcher_ray: str | None = _declare_option(
        None,
        "Run the matcher on this Ray cluster. If unset, each API server has its own.",
        "HOST:PORT",
        pattern=r"^[^\s/]+:\d{1,5}$",
    )
    matcher_replicas: int = _declare_option(
        1, "The number of matcher replicas on Ray.", "an integer above 0", gt=0
    )
    timeout: float = _declare_option(
        120.0,
        "The timeout for rendering a view, in seconds per image. A matcher batch gets half of it.",
        "above 0",
        gt=0,
    )
    image_memory_gb: float | None = _declare_option(
        None,
        "GiB of decoded images that each API server keeps for requests that may need a view. "
        "If unset, the API servers share a quarter of the machine's memory.",
        "above 0",
        gt=0,
    )

    @classmethod
    def get_external_name(cls, name: str) -> str:
        return f"--{PLUGIN_NAME}-{name.replace('_', '-')}"

    @property
    def has_matcher(self) -> bool:
        return _normalize_choice(self.matcher) != NO_MATCHER

    @classmethod
    def from_additional_config(cls, additional_config: object) -> Self | None:
        """Return the options in vLLM's `additional_config`, or None if AGLA is off."""
        if not isinstance(additional_config, dict):
            return None
        values = additional_config.get(PLUGIN_NAME)
        if values is None or values is False:
            return None
        if values is True:
            return cls()
        if not isinstance(values, Mapping):
            raise OptionError(
                f'additional_config["{PLUGIN_NAME}"] must be a dict of options, '
                f"got {reprlib.repr(values)}"
            )
        return cls.parse(values)

    def resolve_request_options(self, extra_args: Mapping[str, Any] | None) -> RequestOptions:
        """Return these options, overridden by the `agla*` keys of a request's `extra_args`."""
        overrides = {}
        for key, value in (extra_args or {}).items():
            if key in _FIELD_BY_REQUEST_KEY:
                overrides[_FIELD_BY_REQUEST_KEY[key]] = value
            elif _is_agla_key(key):
                choices = ", ".join(sorted(_FIELD_BY_REQUEST_KEY))
                raise OptionError(f"Unknown AGLA key {reprlib.repr(key)}; choose from {choices}")
        if self.opt_in and not overrides:
            overrides[PLUGIN_NAME] = False
        inherited = set(_MethodOptions.model_fields)
        if (method := _normalize_choice(overrides.get("method", self.method))) != self.method:
            # A value that was chosen for one method does not suit another with its own default.
            inherited -= {*_get_method_defaults(self.method), *_get_method_defaults(method)}
        return RequestOptions.parse({name: getattr(self, name) for name in inherited} | overrides)


_FIELD_BY_REQUEST_KEY = {
    RequestOptions.get_external_name(name): name for name in RequestOptions.model_fields
}
