"""Builds any architecture of transformers at a tiny size, with inputs for it."""

import copy
import inspect

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

from tests.support.tiny_settings import IMAGE, shrunk

LENGTH = 14
MOST_PARAMETERS = 100_000_000


def model_class(architecture):
    """One that can generate, unless the architecture is an encoder."""
    tables = [auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES, auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES]
    if architecture not in auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES and architecture != "whisper":
        tables.append(auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    name = next(table[architecture] for table in (*tables, auto.MODEL_MAPPING_NAMES) if architecture in table)
    return getattr(transformers, name if isinstance(name, str) else name[0])


def architectures():
    return sorted(
        {
            *auto.MODEL_MAPPING_NAMES,
            *auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
            *auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
            *auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        }
    )


def tiny_config(architecture):
    config_class = model_class(architecture).config_class
    return config_class.from_dict(shrunk(config_class().to_dict()))


def build(architecture, config, implementation):
    """The same weights every time. They get noise, which opens gates that start at 0 and makes attention matter."""
    kind = model_class(architecture)
    with torch.device("meta"):
        size = kind._from_config(copy.deepcopy(config), attn_implementation="eager").num_parameters()
    if size > MOST_PARAMETERS:
        raise MemoryError(f"{size} parameters")
    torch.manual_seed(0)
    model = kind._from_config(copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32)
    for parameter in model.parameters():
        if parameter.is_floating_point() and parameter.numel():
            spread = 0.7 * parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.1
            parameter.data += spread * torch.randn_like(parameter)
    return model.eval()


def _image(config):
    vision = getattr(config, "vision_config", config)
    size = getattr(vision, "image_size", IMAGE)
    frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
    return torch.randn(3, *frames, getattr(vision, "num_channels", 3), *([size] * 2 if isinstance(size, int) else size))


def _sound(config):
    bins = getattr(config, "num_mel_bins", None) or getattr(config, "feature_projection_input_dim", 80)
    if hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
        return torch.randn(3, bins, 2 * config.max_source_positions)
    return torch.randn(3, 64, bins)


def inputs_for(model):
    """A batch of three, without padding. A model that generates text from images gets only the text here."""
    names, config = inspect.signature(model.forward).parameters, model.config
    vocabulary = min(getattr(config.get_text_config(), "vocab_size", None) or 200, 200)
    makers = {
        "input_ids": lambda: torch.randint(5, vocabulary, (3, LENGTH)),
        "bbox": lambda: torch.randint(0, 99, (3, LENGTH, 4)).sort().values,
        "qformer_input_ids": lambda: torch.randint(5, 200, (3, 5)),
        "pixel_values": lambda: _image(config),
        "input_values": lambda: torch.randn(3, 4000),
        "input_features": lambda: _sound(config),
    }
    wanted = [model.main_input_name if model.main_input_name in names else next(iter(names))]
    if hasattr(model, "get_text_features"):
        wanted = ["input_ids", "pixel_values"]
    elif "input_ids" in names and "pixel_values" in wanted:
        wanted.insert(0, "input_ids")
    wanted += [name for name in ("bbox", "qformer_input_ids") if name in names]
    inputs = {name: makers[name]() for name in wanted}
    if hasattr(model, "get_text_features"):  # they pool at the end of the text, which must not be padding
        inputs["input_ids"][:, -1] = max(getattr(config.get_text_config(), "eos_token_id", None) or 0, 200)
    if config.is_encoder_decoder and "decoder_input_ids" in names:
        inputs["decoder_input_ids"] = torch.randint(5, vocabulary, (3, 9))
    return inputs


def inputs_with_images(model):
    """Each text starts with the placeholders of one image."""
    config = model.config
    vision = config.vision_config
    if "image_grid_thw" in inspect.signature(model.forward).parameters:
        patch = getattr(vision, "in_channels", 3) * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2
        images = {"pixel_values": torch.randn(3 * 16, patch), "image_grid_thw": torch.tensor([[1, 4, 4]] * 3)}
    else:
        images = {"pixel_values": _image(config)}
    features = model.base_model.get_image_features(**{name: x.to(model.device) for name, x in images.items()})
    count = features.pooler_output[0].shape[:-1].numel()
    tokens = torch.randint(5, 200, (3, count + LENGTH))
    tokens[:, 1 : 1 + count] = config.image_token_id
    if "mm_token_type_ids" in inspect.signature(model.forward).parameters:
        images["mm_token_type_ids"] = (tokens == config.image_token_id).long()
    return {"input_ids": tokens, **images}
