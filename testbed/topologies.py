"""The network layouts of each family, as arguments of ComfyUI's network classes."""

from __future__ import annotations

from typing import Any

_SD15 = {
    "image_size": 32,
    "in_channels": 4,
    "out_channels": 4,
    "model_channels": 32,
    "use_spatial_transformer": True,
    "legacy": False,
    "channel_mult": [1, 2, 4, 4],
    "num_res_blocks": [2] * 4,
    "transformer_depth": [1] * 6 + [0] * 2,
    "transformer_depth_middle": 1,
    "transformer_depth_output": [1] * 9 + [0] * 3,
    "context_dim": 768,
    "num_heads": 2,
}
_SD21 = _SD15 | {
    "context_dim": 1024,
    "use_linear_in_transformer": True,
    "num_heads": -1,
    "num_head_channels": 32,
}
_SDXL = _SD21 | {
    "channel_mult": [1, 2, 4],
    "num_res_blocks": [2] * 3,
    "transformer_depth": [0, 0, 1, 1, 2, 2],
    "transformer_depth_middle": 2,
    "transformer_depth_output": [0, 0, 0, 1, 1, 1, 2, 2, 2],
    "context_dim": 2048,
    "num_classes": "sequential",
    "adm_in_channels": 2816,
}

NARROW: dict[str, dict[str, Any]] = {
    "sd15": _SD15,
    "sd21": _SD21,
    "sdxl": _SDXL,
    "inpaint": _SD15 | {"in_channels": 9},
    "tiny_sd": _SD15
    | {
        "channel_mult": [1, 2, 4],
        "num_res_blocks": [1] * 3,
        "transformer_depth": [1] * 3,
        "transformer_depth_middle": -2,
        "transformer_depth_output": [1] * 6,
    },
    "ssd": _SDXL | {"transformer_depth_middle": -1},
    "refiner": _SDXL
    | {
        "channel_mult": [1, 2, 4, 4],
        "num_res_blocks": [2] * 4,
        "transformer_depth": [0, 0, 1, 1, 1, 1, 0, 0],
        "transformer_depth_output": [0] * 3 + [1] * 6 + [0] * 3,
        "context_dim": 1280,
        "adm_in_channels": 2560,
    },
}
TOY = _SD15 | {"channel_mult": [1, 1, 2, 2], "context_dim": 32, "num_heads": 1}
FULL_WIDTH: dict[str, dict[str, Any]] = {
    "sd15": _SD15 | {"model_channels": 320, "num_heads": 8},
    "sdxl": _SDXL
    | {
        "model_channels": 320,
        "num_head_channels": 64,
        "transformer_depth": [0, 0, 2, 2, 10, 10],
        "transformer_depth_middle": 10,
        "transformer_depth_output": [0, 0, 0, 2, 2, 2, 10, 10, 10],
    },
}

# fmt: off
_FLUX: dict[str, Any] = {
    "image_model": "flux", "in_channels": 16, "out_channels": 16, "patch_size": 2,
    "hidden_size": 64, "num_heads": 2, "mlp_ratio": 2.0, "depth": 1, "depth_single_blocks": 1,
    "context_in_dim": 32, "vec_in_dim": 16, "qkv_bias": True, "guidance_embed": True,
    "axes_dim": [8, 12, 12], "theta": 10000, "txt_ids_dims": [],
}
_LUMINA2: dict[str, Any] = {
    "image_model": "lumina2", "in_channels": 16, "patch_size": 2,
    "dim": 64, "n_heads": 2, "n_kv_heads": 1, "n_layers": 1, "n_refiner_layers": 1,
    "multiple_of": 32, "ffn_dim_multiplier": 0.5, "qk_norm": True, "cap_feat_dim": 32,
    "axes_dims": [8, 12, 12],
}
# The name of each family's class in `comfy.supported_models`, and its `unet_config`.
TINY_TRANSFORMERS: dict[str, tuple[str, dict[str, Any]]] = {
    "flux": ("Flux", _FLUX),
    "flux2": ("Flux2", _FLUX | {
        "image_model": "flux2", "in_channels": 128, "out_channels": 128, "patch_size": 1,
        "vec_in_dim": None, "qkv_bias": False, "ops_bias": False, "global_modulation": True,
        "mlp_silu_act": True, "axes_dim": [8, 8, 8, 8], "theta": 2000, "txt_ids_dims": [3],
        "default_ref_method": "index", "ref_index_scale": 10.0,
    }),
    "chroma": ("Chroma", {key: _FLUX[key] for key in _FLUX if key != "guidance_embed"} | {
        "image_model": "chroma", "in_channels": 64, "out_channels": 64,
        "in_dim": 64, "out_dim": 64, "hidden_dim": 32, "n_layers": 1,
    }),
    "qwen_image": ("QwenImage", {
        "image_model": "qwen_image", "num_layers": 2, "num_attention_heads": 2,
        "attention_head_dim": 32, "joint_attention_dim": 32, "axes_dims_rope": [8, 12, 12],
    }),
    "krea2": ("Krea2", {
        "image_model": "krea2", "features": 64, "heads": 2, "kvheads": 1, "layers": 2, "tdim": 32,
        "txtdim": 32, "txtlayers": 2, "txtheads": 2, "txtkvheads": 2,
    }),
    "lumina2": ("Lumina2", _LUMINA2),
    # Z-Image's timestep embedding has a fixed width of 256.
    "z_image": ("ZImage", _LUMINA2 | {
        "dim": 256, "n_heads": 8, "n_kv_heads": 8, "z_image_modulation": True,
        "time_scale": 1000.0, "pad_tokens_multiple": 32, "rope_theta": 256.0,
    }),
    "wan": ("WAN21_T2V", {
        "image_model": "wan2.1", "model_type": "t2v", "dim": 64, "ffn_dim": 64, "text_dim": 32,
        "num_heads": 2, "num_layers": 2,
    }),
    "anima": ("Anima", {
        "image_model": "anima", "in_channels": 16, "out_channels": 16, "patch_spatial": 2,
        "patch_temporal": 1, "model_channels": 64, "num_heads": 2, "num_blocks": 2,
        "crossattn_emb_channels": 32, "use_adaln_lora": True, "adaln_lora_dim": 16,
        "pos_emb_cls": "rope3d", "rope_enable_fps_modulation": False,
        "max_img_h": 240, "max_img_w": 240, "max_frames": 128,
    }),
}
FULL_WIDTH["flux"] = _FLUX | {
    "hidden_size": 3072, "num_heads": 24, "mlp_ratio": 4.0, "depth": 19, "depth_single_blocks": 38,
    "context_in_dim": 4096, "vec_in_dim": 768, "axes_dim": [16, 56, 56],
}
# fmt: on


def get_controlnet_arguments(unet_arguments: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of the `ControlNet` that matches a UNet."""
    arguments = {key: value for key, value in unet_arguments.items() if key != "out_channels"}
    return arguments | {"hint_channels": 3}
