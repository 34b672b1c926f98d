"""From whatever names a model to its transformers config, and to a model with no storage."""

from __future__ import annotations

import copy
import difflib
import functools
import json
import os
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from pytest_gpumem.models.extras import require

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedConfig, PreTrainedModel

# A short name, a hub name, a folder, a config, or the contents of a config.json.
ModelSpec: TypeAlias = "str | os.PathLike[str] | Mapping[str, Any] | PreTrainedConfig"

# The keywords of `from_pretrained` that say where a config is found.
HUB_OPTIONS = frozenset(
    {
        "cache_dir",
        "code_revision",
        "force_download",
        "local_files_only",
        "proxies",
        "revision",
        "subfolder",
        "token",
        "trust_remote_code",
    }
)
_FOR_EVERY_PART = ("dtype", "num_hidden_layers")


@functools.cache
def _shapes() -> dict[str, dict[str, Any]]:
    text = resources.files(__package__).joinpath("shapes.json").read_text(encoding="utf-8")
    return {name: entry["config"] for name, entry in json.loads(text)["models"].items()}


def known_models() -> list[str]:
    """The short names, such as "llama-2-7b", whose shapes ship with this package."""
    return sorted(_shapes())


def _is_short_name(model: ModelSpec) -> bool:
    return isinstance(model, str) and model.lower() in _shapes()


def has_checkpoint(model: ModelSpec) -> bool:
    """Whether `model` names a place that holds weights, and not only their shapes."""
    return isinstance(model, str | os.PathLike) and not _is_short_name(model)


def load_config(model: ModelSpec, **options: Any) -> PreTrainedConfig:
    """Return a config of its own for `model`. Only a hub name can contact the network.

    `options` are hub options, such as `revision`, or fields to change, such as
    `num_hidden_layers=2`.
    """
    require("transformers", purpose="pytest_gpumem.models")
    from transformers import AutoConfig, PreTrainedConfig

    changes = {name: value for name, value in options.items() if name not in HUB_OPTIONS}
    if isinstance(model, PreTrainedConfig):
        config = copy.deepcopy(model)
    elif _is_short_name(model):
        return _from_fields(_shapes()[str(model).lower()], changes)
    elif isinstance(model, Mapping):
        return _from_fields(model, changes)
    elif isinstance(model, os.PathLike) and not Path(model).exists():
        # transformers would take it for a hub name.
        raise FileNotFoundError(_not_found(os.fspath(model), "There is no such folder."))
    elif isinstance(model, str | os.PathLike):
        hub = {name: value for name, value in options.items() if name in HUB_OPTIONS}
        try:
            config = AutoConfig.from_pretrained(os.fspath(model), **hub)
        except OSError as error:
            raise OSError(_not_found(os.fspath(model), f"transformers said: {error}")) from error
    else:
        raise TypeError(
            f"cannot take a model from {type(model).__name__}; give a short name "
            f"({', '.join(known_models())}), a hub name, a folder, a config or a dict"
        )
    return _changed(config, changes) if changes else config


def _from_fields(fields: Mapping[str, Any], changes: Mapping[str, Any]) -> PreTrainedConfig:
    from transformers import CONFIG_MAPPING

    model_type = fields.get("model_type")
    if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
        raise ValueError(
            f"the config's model_type is {model_type!r}; "
            "give one that transformers knows, such as 'llama'"
        )
    build, fields = CONFIG_MAPPING[model_type].from_dict, copy.deepcopy(dict(fields))
    config = build(copy.deepcopy(fields))
    for inner, name, value in _targets(config, changes):
        # Built anew, so that derived fields such as head_dim follow the changes.
        target = fields.setdefault(inner, {}) if inner else fields
        target[name] = copy.deepcopy(value)
        _fit_layer_types(target, changes)
    return build(fields) if changes else config


def _changed(config: PreTrainedConfig, changes: Mapping[str, Any]) -> PreTrainedConfig:
    for inner, name, value in _targets(config, changes):
        setattr(target := getattr(config, inner) if inner else config, name, value)
        _fit_layer_types(vars(target), changes)
    return config


def reaches(config: PreTrainedConfig, name: str) -> bool:
    """Whether it is a field of the config, or of one inside it."""
    return any(hasattr(each, name) for each in _configs_in(config).values())


def set_dtype(config: PreTrainedConfig, dtype: torch.dtype) -> None:
    _changed(config, {"dtype": dtype})


def _configs_in(config: PreTrainedConfig) -> dict[str, PreTrainedConfig]:
    """By attribute. The outer one has an empty name."""
    inner = {name: getattr(config, name, None) for name in config.sub_configs}
    return {"": config} | {name: each for name, each in inner.items() if each is not None}


def _targets(config: PreTrainedConfig, changes: Mapping[str, Any]) -> list[tuple[str, str, Any]]:
    """For each change, the configs that it is for, with its name there."""
    if unknown := [name for name in changes if not reaches(config, name)]:
        known = {name for each in _configs_in(config).values() for name in each.to_diff_dict()}
        raise ValueError(
            f"{type(config).__name__} has no field {', '.join(map(repr, unknown))}; "
            f"its fields are {', '.join(sorted(known))}"
        )
    configs, text = _configs_in(config), config.get_text_config()
    found = []
    for name, value in changes.items():
        having = [inner for inner, each in configs.items() if hasattr(each, name)]
        if name not in _FOR_EVERY_PART:  # a width is the language model's, and not its encoder's
            having = [inner for inner in having if configs[inner] is text or not inner] or having
        found += [(inner, configs[inner].attribute_map.get(name, name), value) for inner in having]
        if name == "num_hidden_layers" and hasattr(config, "decoder_layers"):
            found.append(("", "decoder_layers", value))
    return found


def _fit_layer_types(fields: dict[str, Any], changes: Mapping[str, Any]) -> None:
    """A config with more or fewer layer types than layers cannot be saved."""
    types, count = fields.get("layer_types"), fields.get("num_hidden_layers")
    if "layer_types" not in changes and types and count is not None:
        fields["layer_types"] = [types[i % len(types)] for i in range(count)]


def _not_found(name: str, reason: str) -> str:
    close = difflib.get_close_matches(name.rpartition("/")[2].lower(), known_models(), n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return (
        f"found no config for {name!r}.{hint} These short names need no download: "
        f"{', '.join(known_models())}. {reason}"
    )


def model_class_for(config: PreTrainedConfig) -> Any:
    """The class that the config names, else a language model if there is one, else the bare one."""
    import transformers as hf

    for name in config.architectures or ():
        named = getattr(hf, name, None)
        if getattr(named, "config_class", None) is type(config):
            return named
    # First, since the causal class of an encoder-decoder is its decoder alone.
    if config.is_encoder_decoder and type(config) in hf.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        return hf.AutoModelForSeq2SeqLM
    if config.is_encoder_decoder and type(config) in hf.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING:
        return hf.AutoModelForSpeechSeq2Seq
    remote = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or ())
    if remote or type(config) in hf.MODEL_FOR_CAUSAL_LM_MAPPING:
        return hf.AutoModelForCausalLM
    if type(config) in hf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return hf.AutoModelForImageTextToText
    return hf.AutoModel


def meta_model(
    config: PreTrainedConfig, dtype: torch.dtype, model_class: Any = None, **options: Any
) -> PreTrainedModel:
    """The model's modules and shapes, with no memory behind them."""
    import torch

    model_class = model_class or model_class_for(config)
    if hasattr(model_class, "from_config"):
        build = model_class.from_config
    else:  # not an Auto class, so its code is here already
        build = model_class._from_config
        options.pop("trust_remote_code", None)
    config = copy.deepcopy(config)  # building writes the attention implementation into it
    vars(config).pop("quantization_config", None)
    set_dtype(config, dtype)
    with torch.device("meta"):
        return build(config, dtype=dtype, **options)
