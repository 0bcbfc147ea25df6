"""Builds any architecture of transformers at a tiny size, with inputs for it."""

import copy
import inspect
import re

import torch
import transformers
from transformers.models.auto import modeling_auto as auto

VOCABULARY, LENGTH, IMAGE = 400, 14, 32
MOST_PARAMETERS = 40_000_000

# The largest value of each setting, by its name.
_SIZES = {
    r"(.*_)?(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim|emb_dim|proj_dim|projection_dim)": 64,
    r"d_model|n_embd|dim|d_embed|lru_width|width|projection_size|true_hidden_size|hidden_size_global": 64,
    r"(.*_)?(intermediate_size|ffn_dim|ffn_hidden_size|intermediate_dim)(_mlp)?|d_ff|d_inner|n_inner|dff": 64,
    r"(.*_)?(attention_heads|num_heads|n_heads?|query_groups|key_heads|value_heads)|(.*_)?(key_value|kv)_heads": 4,
    r"(.*_)?head_dim|d_kv|d_head|dim_head|kv_channels|head_size|attention_head_size": 16,
    r"(.*_)?lora_rank|(mamba_)?d_state|state_size|ssm_state_size": 16,
    r"qk_rope_head_dim|qk_nope_head_dim|rotary_dim|(mamba_)?chunk_size": 8,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts|zero_expert_num": 4,
    r"num_experts_per_tok|moe_topk|moe_k|moe_top_k|top_k_experts|num_selected_experts": 2,
    r"n_groups?|topk_group|mamba_n_groups|first_k_dense_replace|num_dense_layers": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"(.*_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"sliding_window(_size)?|window_size|attention_chunk_size|attention_window_size|local_attention": 6,
    r"max_position_embeddings|n_positions|max_seq_len": 256,
    r"max_source_positions": 64,
    r"image_size": IMAGE,
    r"patch_size": 8,
}
_DERIVED = ("out_features", "out_indices", "stage_names", "_out_features", "_out_indices")
_DEPTH = r"(num_|n_)?(hidden_|encoder_|decoder_)?layers?|depth"


def _layer_indices(settings, depth):
    """The first layer of each kind, and at least two."""
    patterns = [x for x in settings.values() if isinstance(x, list) and len(x) == depth and isinstance(x[0], str)]
    kinds = list(zip(*patterns, strict=True))
    return sorted({0, 1} | {kinds.index(kind) for kind in kinds})


def _shrunk(settings):
    """Settings that are too large for a rule of `_SIZES` are cut down to it."""
    depth = settings.get("num_hidden_layers") or settings.get("num_layers") or 0
    layers = _layer_indices(settings, depth) if isinstance(depth, int) and depth > 2 else [0, 1]
    result = {}
    for name, value in settings.items():
        if name in _DERIVED:
            continue
        limits = [limit for pattern, limit in _SIZES.items() if re.fullmatch(pattern, str(name))]
        if isinstance(value, dict):
            value = _shrunk(value)
        elif isinstance(value, list) and len(value) == depth > 2:
            value = [value[i] for i in layers]
        elif name == "mrope_section":
            value = [2, 3, 3]
        elif name == "eos_token_id" and isinstance(value, list):
            value = 2
        elif type(value) is int and re.fullmatch(_DEPTH, str(name)):
            value = min(value, len(layers))
        elif type(value) is int and re.fullmatch(r".*token_(id|index)", str(name)) and value >= VOCABULARY:
            value = VOCABULARY - 1 - value % 97
        elif type(value) is int and limits:
            value = min(value, *limits)
        result[name] = value
    heads, kv_heads = settings.get("num_attention_heads"), settings.get("num_key_value_heads")
    if type(heads) is type(kv_heads) is int and 1 < kv_heads < heads and "kv_lora_rank" not in settings:
        result["num_key_value_heads"] = 2
    if "qk_rope_head_dim" in settings:
        result["num_key_value_heads"] = result.get("num_attention_heads")
        result.pop("head_dim", None)
    return result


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
    settings = _shrunk(config_class().to_dict())
    if architecture == "gpt_neo":
        settings["attention_types"] = [[["global", "local"], 1]]
    return config_class.from_dict(settings)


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
    makers = {
        "input_ids": lambda: torch.randint(5, 200, (3, LENGTH)),
        "pixel_values": lambda: _image(config),
        "input_values": lambda: torch.randn(3, 4000),
        "input_features": lambda: _sound(config),
    }
    wanted = [model.main_input_name if model.main_input_name in names else next(iter(names))]
    if hasattr(model, "get_text_features"):
        wanted = ["input_ids", "pixel_values"]
    inputs = {name: makers[name]() for name in wanted}
    if hasattr(model, "get_text_features"):  # they pool at the end of the text, which must not be padding
        inputs["input_ids"][:, -1] = max(getattr(config.get_text_config(), "eos_token_id", None) or 0, 200)
    if config.is_encoder_decoder and "decoder_input_ids" in names:
        inputs["decoder_input_ids"] = torch.randint(5, 200, (3, 9))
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
