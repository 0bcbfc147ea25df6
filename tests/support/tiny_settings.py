"""Cuts the default settings of a transformers configuration down to a tiny model."""

import re

VOCABULARY, IMAGE = 400, 32

# The largest value of each setting, by its name.
_SIZES = {
    r"(.*_)?(hidden_size|hidden_dim|embed_dim|embedding_size|embedding_dim|emb_dim|proj_dim|projection_dim)": 64,
    r"adapter_(in_dim|out_dim|input_size)": 64,
    r"d_model|n_embd|dim|d_embed|lru_width|width|projection_size|true_hidden_size|hidden_size_global": 64,
    r"(.*_)?(intermediate_size|ffn_dim|ffn_hidden_size|intermediate_dim)(_mlp)?|d_ff|d_inner|n_inner|dff": 64,
    r"(.*_)?(attention_heads|num_heads|n_heads?|query_groups|key_heads|value_heads)|(.*_)?(key_value|kv)_heads": 4,
    r"(.*_)?head_dim|d_kv|d_head|dim_head|kv_channels|head_size|attention_head_size": 16,
    r"(.*_)?lora_rank|(mamba_)?d_state|state_size|ssm_state_size": 16,
    r"qk_rope_head_dim|qk_nope_head_dim|rotary_dim|(mamba_)?chunk_size": 8,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts|zero_expert_num": 4,
    r"num_experts_per_tok|moe_topk|moe_k|moe_top_k|top_k_experts|num_selected_experts": 2,
    r"index_topk|num_experts_per_token": 3,
    r"n_groups?|topk_group|mamba_n_groups|first_k_dense_replace|num_dense_layers": 1,
    r"num_kv_shared_layers|num_nextn_predict_layers": 0,
    r"(.*_)?vocab_size(_per_layer_input)?": VOCABULARY,
    r"sliding_window(_size)?|window_size|attention_chunk_size|attention_window_size|local_attention": 6,
    r"max_position_embeddings|n_positions|max_seq_len": 256,
    r"max_source_positions": 64,
    r"image_size": IMAGE,
    r"patch_size": 8,
}
_DERIVED = r"_?out_(features|indices)|stage_names|qk_head_dim|_name_or_path|output_attentions"
_DEPTH = r"(num_|n_)?(hidden_|encoder_|decoder_)?layers?|depth"


# Some defaults leave out what the model needs.
_IF_NONE = {"head_dim": 16, "num_key_value_heads": 2, "vocab_size": VOCABULARY, "num_experts_per_tok": 2}
_IF_NONE |= {"n_routed_experts": 4, "n_shared_experts": 1}

_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_ZAMBA = {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
_ZAMBA |= {"attention_hidden_size": 128, "attention_head_dim": 32}
_QWEN_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_QWEN_INDEXER |= {"indexer_budget": 4, "indexer_compress_ratio": 2}
_SWIN = {"embed_dim": 16, "depths": [2, 2], "num_heads": [2, 2], "num_layers": 2, "window_size": 2, "hidden_size": 32}


def _rope(*sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}}


# What the rules cannot find, by model type.
_BY_TYPE = {
    "bamba": _MAMBA | {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 99},
    "chameleon": {"vocabulary_map": {"<image>": 3}},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _rope(3, 3, 2)["rope_parameters"]}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4},
        "ffn_config": {"ffn_hidden_size": 64, "hidden_size": 64},
    },
    "deepseek_v4": {"head_dim": 64, "o_groups": 2},
    "dots3_note_text": {"head_dim": 16, "per_layer_config": None},
    "glm5_next_text": {"index_topk": 4, "index_kpool": 2},
    "hy_v4_vl_text": _rope(2, 1, 1),
    "emu3": {"vocabulary_map": {"<image>": 3, "<|extra_200|>": 4}},
    "esm": {"pad_token_id": 0, "mask_token_id": 1},
    "perceiver": {"d_latents": 64, "num_latents": 16, "num_self_attends_per_block": 2},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": _MAMBA | _HYBRID,
    "hrm_text": {"num_layers_per_stack": 1, "num_hidden_layers": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": dict.fromkeys(("index_layers", "kv_source_layers", "mlp_only_layers"))
    | {"index_num_heads": 2, "index_pool_size": 8, "index_compression": 2}
    | {"index_num_local_tokens": 2, "index_num_sink_tokens": 1},
    "layoutlmv3": {"coordinate_size": 8, "shape_size": 16},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "lilt": {"hidden_size": 96},
    "longcat_flash": {"head_dim": 8, "num_layers": 1},
    "mamba2": {"num_heads": 8},
    # The sparse layer comes first. In 5.17 its indexer scores padded tokens, whose states differ after any attention.
    "minimax_m3_vl_text": {"layer_types": None, "sparse_attention_config": {"sparse_attention_freq": [1, 0]}}
    | {"index_n_heads": 2, "index_block_size": 3, "index_topk_blocks": 2},
    "mobilebert": {"intra_bottleneck_size": 64},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"]},
    "reformer": {"axial_pos_embds_dim": [16, 48], "is_decoder": True},
    "xlstm": {"hidden_size": 256, "embedding_dim": 256, "num_blocks": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": _ZAMBA,
    "zamba2": _ZAMBA | {"hybrid_layer_ids": [1, 2], "mamba_headdim": 16},
    **dict.fromkeys(("qwen4_text", "qwen4_exp_text", "qwen4_moe_text"), _QWEN_INDEXER),
    **dict.fromkeys(("swin", "swinv2", "donut-swin", "maskformer-swin"), _SWIN),
    **dict.fromkeys(("qwen2_vl_text", "qwen2_5_vl_text", "qwen2_5_omni_text", "paddleocr_vl_text"), _rope(2, 3, 3)),
    **dict.fromkeys(("glm4v_text", "glm_image_text", "glm_ocr_text"), _rope(2, 3, 3)),
    "ernie4_5_vl_moe_text": _rope(3, 3, 2),
    "glm4v_moe_text": _rope(2, 1, 1),
    "qwen2_5_vl_vision": {"window_size": 32, "fullatt_block_indexes": [1]},
}


def _layer_indices(settings, depth):
    """The first layer of each kind, and at least two."""
    patterns = [x for x in settings.values() if isinstance(x, list) and len(x) == depth and isinstance(x[0], str)]
    kinds = list(zip(*patterns, strict=True))
    return sorted({0, 1} | {kinds.index(kind) for kind in kinds})


def _shrunk_value(name, value, depth, layers):
    if name == "per_layer_config" and value:
        return {str(layers.index(int(i))): shrunk(own) for i, own in value.items() if int(i) in layers}
    if isinstance(value, dict):
        return shrunk(value)
    if isinstance(value, list) and len(value) == depth > 2:
        return [value[i] for i in layers]
    if name == "mrope_section":
        return [2, 3, 3]
    if name == "eos_token_id" and isinstance(value, list):
        return 2
    if value is None:
        return _IF_NONE.get(name)
    if type(value) is not int:
        return value
    if re.fullmatch(_DEPTH, name):
        return min(value, len(layers))
    if re.fullmatch(r".*token_(id|index)", name) and value >= VOCABULARY:
        return VOCABULARY - 1 - value % 97
    return min([value, *(limit for pattern, limit in _SIZES.items() if re.fullmatch(pattern, name))])


def shrunk(settings):
    depth = settings.get("num_hidden_layers") or settings.get("num_layers") or 0
    layers = _layer_indices(settings, depth) if isinstance(depth, int) and depth > 2 else [0, 1]
    result = {
        name: _shrunk_value(str(name), value, depth, layers)
        for name, value in settings.items()
        if not re.fullmatch(_DERIVED, str(name))
    }
    heads, kv_heads = settings.get("num_attention_heads"), settings.get("num_key_value_heads")
    if "kv_lora_rank" in settings:
        result["num_key_value_heads"] = result.get("num_attention_heads")
        result.pop("head_dim", None)
    elif type(heads) is type(kv_heads) is int and 1 < kv_heads < heads:
        result["num_key_value_heads"] = 2
    return result | _BY_TYPE.get(settings.get("model_type"), {})


SMALL = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
SMALL |= {"num_key_value_heads": 2, "head_dim": 16, "vocab_size": 99, "initializer_range": 0.2, "pad_token_id": 0}


RANDOM = {
    "llama": {},
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8},
    "gpt_oss": {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 1},
}
