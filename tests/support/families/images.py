"""The image models."""

# ruff: noqa: C408
import torch
from hosting import noise

from .family import TEXT, Family, image, pooled, references, still, unmasked
from .videos import COSMOS_2, HUNYUAN, KANDINSKY, glyphs

# fmt: off
TWO_STREAMS = dict(
    hidden_size=256, num_heads=2, depth=2, depth_single_blocks=2, context_in_dim=TEXT, mlp_ratio=4.0, qkv_bias=True,
    axes_dim=[16, 56, 56], theta=10000, patch_size=2, txt_ids_dims=[], vec_in_dim=None,
)
FLUX_1 = Family(
    "Flux FluxSchnell FluxInpaint", dict(TWO_STREAMS, in_channels=16, out_channels=16, vec_in_dim=TEXT), [image(16)],
    pooled,
)
FLUX_2 = Family(
    "Flux2",
    dict(
        TWO_STREAMS, in_channels=128, out_channels=128, patch_size=1, axes_dim=[32] * 4, txt_ids_dims=[3],
        mlp_ratio=3.0, guidance_embed=True, global_modulation=True, mlp_silu_act=True, qkv_bias=False, ops_bias=False,
        default_ref_method="index", ref_index_scale=10.0,
    ),
    [image(128)],
)
CHROMA = Family(
    "Chroma", dict(TWO_STREAMS, in_channels=64, out_channels=64, in_dim=64, out_dim=256, hidden_dim=128, n_layers=1),
    [image(16)],
)
RADIANCE = dict(
    in_channels=3, out_channels=3, patch_size=4, nerf_hidden_size=16, nerf_mlp_ratio=2, nerf_depth=1, nerf_max_freqs=4,
    nerf_tile_size=512, nerf_final_head_type="conv", nerf_embedder_dtype=torch.float32, use_x0=False,
    use_sequential_txt_ids=False,
)
KREA_2 = Family(
    "Krea2", dict(features=256, heads=2, kvheads=1, layers=9, txtdim=128, txtlayers=3, txtheads=1, txtkvheads=1),
    [still(16)], text_width=3 * 128,
)
QWEN = Family("QwenImage", dict(num_layers=2, num_attention_heads=2, joint_attention_dim=TEXT), [still(16)])
QWEN_2_1 = Family(
    "QwenImage21", dict(heads=2, layers=3, text_width=TEXT, caches_the_prompt=True), [image(16)], is_imitated=True,
)
MAGE = QWEN.but("MageFlow", latents=[image(128)])
LUMINA = Family(
    "Lumina2",
    dict(
        in_channels=16, dim=192, n_heads=2, n_kv_heads=1, n_layers=9, axes_dims=[32] * 3, cap_feat_dim=TEXT,
        qk_norm=True,
    ),
    [image(16)], unmasked,
)
Z_IMAGE = LUMINA.but(
    "ZImage",
    dict(
        dim=256, n_kv_heads=2, axes_dims=[32, 48, 48], ffn_dim_multiplier=8 / 3, z_image_modulation=True,
        time_scale=1000.0, pad_tokens_multiple=32,
    ),
)
Z_PIXELS = dict(
    in_channels=3, patch_size=4, n_layers=2, n_refiner_layers=1, decoder_in_channels=48, decoder_hidden_size=64,
    decoder_num_res_blocks=1,
)
OMNIGEN_SHAPE = dict(
    hidden_size=240, num_attention_heads=2, num_kv_heads=1, axes_dim_rope=[40] * 3, num_layers=2, num_refiner_layers=1,
)
OMNIGEN = Family("Omnigen2", dict(OMNIGEN_SHAPE, text_feat_dim=TEXT), [image(16)], unmasked)
BOOGU = Family(
    "Boogu", dict(OMNIGEN_SHAPE, instruction_feat_dim=TEXT, num_double_stream_layers=2), [image(16)], unmasked,
)
JOY = Family("JoyImage", dict(hidden_size=256, num_attention_heads=2, text_dim=TEXT, num_layers=2), [still(16)])
SD3 = Family(
    "SD3",
    dict(
        depth=3, input_size=None, adm_in_channels=TEXT, num_patches=32 * 32, pos_embed_max_size=32,
        context_embedder_config={"target": "torch.nn.Linear", "params": {"in_features": TEXT, "out_features": 192}},
    ),
    [image(16)], pooled,
)
PIXEL_DIT = Family(
    "PixelDiTT2I",
    dict(
        hidden_size=128, num_groups=2, patch_depth=9, pixel_attn_hidden_size=144, pixel_num_groups=2, patch_size=4,
        txt_embed_dim=TEXT,
    ),
    [image(3, 2)],
)
HIDREAM = dict(
    patch_size=2, in_channels=16, num_layers=2, num_single_layers=2, num_attention_heads=2, caption_channels=[TEXT] * 2,
    text_emb_dim=TEXT, axes_dims_rope=[64, 32, 32], llama_layers=[0, 1, 2, 3],
)
HIDREAM_O1 = dict(
    text_config_overrides=dict(
        hidden_size=256, intermediate_size=512, num_hidden_layers=2, num_attention_heads=2, num_key_value_heads=1,
    ),
    vision_config_overrides=dict(hidden_size=64, num_heads=2, intermediate_size=64, depth=1, out_hidden_size=256),
)
# fmt: on


def t5_ids(size):
    return {"t5xxl_ids": torch.arange(size.tokens), "t5xxl_weights": torch.ones(size.tokens)}


def llama_layers(size):
    return pooled(size) | {"conditioning_llama3": noise(1, 4, size.tokens, TEXT)}


def second_prompt(size):
    return unmasked(size) | {"conditioning_mt5xl": noise(1, 256, TEXT), "attention_mask_mt5xl": torch.ones(1, 256)}


def low_quality(size):
    return {"lq_latent": noise(1, 16, size.height // 2, size.width // 2), "degrade_sigma": torch.zeros(1)}


IMAGES = {
    "Flux.1": FLUX_1,
    "Flux.1 Kontext": FLUX_1.given(references(image(16))),
    "Flux.2": FLUX_2,
    "Flux.2 with references": FLUX_2.given(references(image(128))),
    "Krea 2": KREA_2,
    "Krea 2 with references": KREA_2.given(references(still(16), reference_latents_method="index_timestep_zero")),
    "Chroma": CHROMA,
    "Chroma Radiance": CHROMA.but("ChromaRadiance", RADIANCE, latents=[image(3, 2)]),
    "Anima": COSMOS_2.but("Anima", dict(in_channels=16, crossattn_emb_channels=1024), extras=t5_ids, text_width=1024),
    "Z-Image": Z_IMAGE,
    "Z-Image with references": Z_IMAGE.given(references(image(16))),
    "Z-Image in pixel space": Z_IMAGE.but("ZImagePixelSpace", Z_PIXELS, latents=[image(3, 2)]),
    "Qwen-Image 2.1": QWEN_2_1,
    "Qwen-Image 2.1 without its cache": QWEN_2_1.but(config={"caches_the_prompt": False}),
    "Qwen-Image": QWEN,
    "Qwen-Image-Edit": QWEN.given(references(still(16))),
    "Qwen-Image-Edit 2511": QWEN.given(references(still(16), reference_latents_method="index_timestep_zero")),
    "SD3": SD3,
    "SD3.5 Medium": SD3.but(
        config=dict(
            depth=5,
            qk_norm="rms",
            x_block_self_attn_layers=[0, 1],
            context_embedder_config={"target": "torch.nn.Linear", "params": {"in_features": TEXT, "out_features": 320}},
        )
    ),
    "AuraFlow": Family(
        "AuraFlow",
        dict(dim=256, n_heads=1, n_layers=4, n_double_layers=2, global_conddim=256, cond_seq_dim=TEXT),
        [image(4)],
    ),
    "Boogu": BOOGU,
    "Boogu with references": BOOGU.given(references(image(16))),
    "ERNIE-Image": Family(
        "ErnieImage",
        dict(hidden_size=256, num_attention_heads=2, num_layers=2, ffn_hidden_size=512, text_in_dim=TEXT),
        [image(128)],
    ),
    "HiDream-I1": Family("HiDream", HIDREAM, [image(16)], llama_layers),
    "HiDream-O1": Family(
        "HiDreamO1", HIDREAM_O1, [image(3, 16)], lambda size: {"text_input_ids": torch.arange(size.tokens)[None]}
    ),
    "HunyuanDiT": Family(
        "HunyuanDiT HunyuanDiT1",
        dict(hidden_size=176, num_heads=2, depth=6, text_states_dim=TEXT, text_states_dim_t5=TEXT, text_len=20),
        [image(4)],
        second_prompt,
    ),
    "HunyuanImage 2.1": HUNYUAN.but(
        "HunyuanImage21 HunyuanImage21Refiner",
        dict(in_channels=64, out_channels=64, patch_size=[1, 1], axes_dim=[64, 64], vec_in_dim=None, byt5=True),
        latents=[image(64)],
        extras=glyphs,
    ),
    "Ideogram 4": Family(
        "Ideogram4",
        dict(num_layers=2, num_attention_heads=1, intermediate_size=512, adaln_dim=64, llm_features_dim=TEXT),
        [image(128)],
    ),
    "JoyImage": JOY,
    "JoyImage with references": JOY.given(references(still(16))),
    "Kandinsky 5 Image": KANDINSKY.but("Kandinsky5Image", dict(visual_embed_dim=64), latents=[image(16)]),
    "Lens": Family(
        "Lens",
        dict(num_layers=2, num_attention_heads=2, enc_hidden_dim=TEXT),
        [image(128)],
        unmasked,
        text_width=4 * TEXT,
    ),
    "LongCat-Image": FLUX_1.but("LongCatImage", dict(vec_in_dim=None, txt_ids_dims=[1, 2])),
    "Lumina 2": LUMINA,
    "Mage-Flow": MAGE,
    "Mage-Flow with references": MAGE.given(references(image(128))),
    "OmniGen2": OMNIGEN,
    "OmniGen2 with references": OMNIGEN.given(references(image(16))),
    "Ovis-Image": FLUX_1.but("FluxSchnell", dict(vec_in_dim=None, txt_ids_dims=[1, 2], yak_mlp=True, txt_norm=True)),
    "PiD": PIXEL_DIT.but(
        "PiD", dict(patch_size=16, lq_hidden_dim=32, lq_num_res_blocks=1), latents=[image(3, 16)], extras=low_quality
    ),
    # Its position embedding divides by zero on a smaller latent.
    "PixArt": Family(
        "PixArtSigma PixArtAlpha",
        dict(hidden_size=144, num_heads=2, depth=2, caption_channels=TEXT, micro_condition=False, pe_interpolation=1),
        [image(4, 4)],
    ),
    "PixelDiT": PIXEL_DIT,
}
