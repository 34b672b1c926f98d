"""What each family of multimodal models needs beside a tokenizer, so that an engine profiles the
same largest image or sound as with the published files."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_PREPROCESSOR = "preprocessor_config.json"


@dataclass
class Media:
    tokens: dict[str, int | None] = field(default_factory=dict)
    """Special ones, with their ids where the config has those."""
    words: list[str] = field(default_factory=list)
    image: str = ""
    video: str = ""
    """What stands for one in a chat's prompt."""
    tokenizer_settings: dict[str, Any] = field(default_factory=dict)
    files: dict[str, dict[str, Any]] = field(default_factory=dict)


def has_media(config: PreTrainedConfig) -> bool:
    return config.model_type in _FAMILIES


def media_of(config: PreTrainedConfig) -> Media:
    return _FAMILIES[config.model_type](config) if has_media(config) else Media()


def _gemma3(config: PreTrainedConfig) -> Media:
    side = config.vision_config.image_size
    roles = {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image_soft_token>",
    }
    processor = {"processor_class": "Gemma3Processor"}
    images = {"image_processor_type": "Gemma3ImageProcessor", "size": _square(side)}
    return Media(
        tokens={token: getattr(config, f"{role}_index") for role, token in roles.items()},
        words=["\n" * count for count in range(1, 5)],  # vLLM looks each of these up
        image=roles["boi_token"],
        tokenizer_settings={"extra_special_tokens": roles},
        files={
            _PREPROCESSOR: processor | images,
            "processor_config.json": processor | {"image_seq_length": config.mm_tokens_per_image},
        },
    )


def _qwen3_vl(config: PreTrainedConfig) -> Media:
    vision = config.vision_config
    patches = {
        "processor_class": "Qwen3VLProcessor",
        "patch_size": vision.patch_size,
        "temporal_patch_size": vision.temporal_patch_size,
        "merge_size": vision.spatial_merge_size,
    }
    # The fewest and most pixels are those that Qwen publishes with Qwen3-VL-8B-Instruct.
    images = {"shortest_edge": 65_536, "longest_edge": 16_777_216}
    videos = {"shortest_edge": 4_096, "longest_edge": 25_165_824}
    return Media(
        tokens={
            "<|vision_start|>": config.vision_start_token_id,
            "<|vision_end|>": config.vision_end_token_id,
            "<|image_pad|>": config.image_token_id,
            "<|video_pad|>": config.video_token_id,
        },
        image="<|vision_start|><|image_pad|><|vision_end|>",
        video="<|vision_start|><|video_pad|><|vision_end|>",
        files={
            _PREPROCESSOR: patches
            | {"image_processor_type": "Qwen2VLImageProcessor", "size": images},
            "video_preprocessor_config.json": patches
            | {"video_processor_type": "Qwen3VLVideoProcessor", "size": videos},
        },
    )


def _llama4(config: PreTrainedConfig) -> Media:
    size = _square(config.vision_config.image_size)
    images = {"image_processor_type": "Llama4ImageProcessor", "size": size}
    return Media(
        tokens={
            "<|image_start|>": config.boi_token_index,
            "<|image_end|>": config.eoi_token_index,
            "<|patch|>": config.image_token_index,
            **dict.fromkeys(("<|image|>", "<|tile_x_separator|>", "<|tile_y_separator|>")),
        },
        image="<|image|>",
        files={_PREPROCESSOR: {"processor_class": "Llama4Processor"} | images},
    )


def _whisper(config: PreTrainedConfig) -> Media:
    from transformers.models.whisper.tokenization_whisper import LANGUAGES

    names = (*LANGUAGES, "translate", "transcribe", "startofprev", "nospeech", "notimestamps")
    sound = {
        "feature_extractor_type": "WhisperFeatureExtractor",
        "feature_size": config.num_mel_bins,
    }
    return Media(
        tokens={"<|startoftranscript|>": config.decoder_start_token_id}
        | dict.fromkeys(f"<|{name}|>" for name in names),
        tokenizer_settings={"tokenizer_class": "WhisperTokenizer", "unk_token": "<eos>"},
        files={_PREPROCESSOR: {"processor_class": "WhisperProcessor"} | sound},
    )


def _square(side: int) -> dict[str, int]:
    return {"height": side, "width": side}


_FAMILIES: dict[str, Callable[[PreTrainedConfig], Media]] = {
    "gemma3": _gemma3,
    "llama4": _llama4,
    "qwen3_vl": _qwen3_vl,
    "qwen3_vl_moe": _qwen3_vl,
    "whisper": _whisper,
}
