"""The video models."""

# ruff: noqa: C408
from types import SimpleNamespace

import torch
from hosting import noise

from .family import TEXT, Family, Size, like, padded, pooled, still, unmasked, video

# fmt: off
H3 = Family(
    "MiniMaxH3",
    dict(
        hidden_size=256, num_attention_heads=2, num_layers=5, token_refiner_num_layers=1, ffn_hidden_size=512,
        text_dim=TEXT, time_embed_hidden_size=128, time_embed_dim=64,
    ),
    [video(24), lambda size: (32, 2, 3 * size.frames)],
)
LTX_VIDEO = Family(
    "LTXV", dict(num_layers=2, num_attention_heads=2, cross_attention_dim=128, caption_channels=TEXT), [video(128)],
    unmasked,
)
LTX_2 = Family(
    "LTXAV",
    dict(
        num_layers=2, num_attention_heads=2, audio_num_attention_heads=2, cross_attention_dim=256,
        audio_cross_attention_dim=128, caption_channels=TEXT, rope_type="split", use_middle_indices_grid=True,
        causal_temporal_positioning=True, connector_num_attention_heads=1, connector_num_layers=1,
    ),
    [video(128), lambda size: (8, 3 * size.frames, 16)], text_width=2 * TEXT,
)
LTX_2_3 = LTX_2.but(
    config=dict(cross_attention_adaln=True, apply_gated_attention=True, caption_proj_before_connector=True),
    text_width=256 + 128,
)
HUNYUAN = Family(
    "HunyuanVideo HunyuanVideoSkyreelsI2V",
    dict(
        in_channels=16, out_channels=16, hidden_size=256, num_heads=2, depth=3, depth_single_blocks=9, mlp_ratio=2.0,
        context_in_dim=TEXT, vec_in_dim=TEXT, patch_size=[1, 2, 2], axes_dim=[16, 56, 56], theta=256, qkv_bias=True,
        guidance_embed=True, byt5=False, meanflow=False, meanflow_sum=False, use_cond_type_embedding=False,
        vision_in_dim=None,
    ),
    [video(16)], lambda size: pooled(size) | padded(size),
)
HUNYUAN_1_5 = dict(
    in_channels=65, out_channels=32, depth=9, depth_single_blocks=0, patch_size=[1, 1, 1], vec_in_dim=None,
    guidance_embed=False, byt5=True, use_cond_type_embedding=True, vision_in_dim=TEXT,
)
WAN = Family(
    "WAN21_T2V WAN21_FlowRVS", dict(dim=256, num_heads=2, num_layers=2, ffn_dim=512, text_dim=TEXT), [video(16)],
)
COSMOS_SHAPE = dict(
    model_channels=256, num_heads=2, num_blocks=2, out_channels=16, crossattn_emb_channels=TEXT, max_img_h=240,
    max_img_w=240, max_frames=128, patch_spatial=2, patch_temporal=1, pos_emb_cls="rope3d", use_adaln_lora=True,
    adaln_lora_dim=32,
)
COSMOS_2 = Family("CosmosT2IPredict2", dict(COSMOS_SHAPE, rope_enable_fps_modulation=False), [still(16)])
COSMOS_1 = dict(
    COSMOS_SHAPE, block_x_format="THWBD", affline_emb_norm=True, extra_per_block_abs_pos_emb=True,
    extra_per_block_abs_pos_emb_type="learnable",
)
KANDINSKY = Family(
    "Kandinsky5",
    dict(
        model_dim=128, ff_dim=256, time_dim=64, in_text_dim=TEXT, in_text_dim2=TEXT, num_text_blocks=1,
        num_visual_blocks=2,
    ),
    [video(16)], pooled,
)
# Its code insists on the real width of the MLP.
MOCHI = dict(
    depth=3, num_heads=2, hidden_size_x=256, hidden_size_y=128, mlp_ratio_x=48.0, in_channels=12, learn_sigma=False,
    qk_norm=True, qkv_bias=False, posenc_preserve_area=True, timestep_scale=1000.0, use_t5=True, t5_feat_dim=TEXT,
    t5_token_length=20,
)
COGVIDEO = dict(
    num_attention_heads=2, num_layers=2, time_embed_dim=64, text_embed_dim=TEXT, use_rotary_positional_embeddings=True,
)
SEEDVR = dict(
    vid_dim=256, heads=2, num_layers=6, mm_layers=2, txt_in_dim=TEXT, norm_eps=1e-5, mlp_type="swiglu",
    vid_out_norm=True,
)
# fmt: on


def keyframe(size):
    """The prompt then holds the picture's tokens too, which are tagged as video."""
    tags = torch.ones(size.tokens, dtype=torch.long)
    tags[2:6] = 0
    return {
        "minimax_keyframes": [{"resolved_frame_index": 0, "latent": like(still(24), size)}],
        "minimax_token_tags": tags,
    }


def picture_and_sound(_):
    picture = {"kind": "image", "latent_h": 6, "latent_w": 4, "latent": noise(1, 24, 1, 6, 4)}
    return {"minimax_refs": [picture, {"kind": "audio", "ref_audio_t": 5, "audio_latent": noise(1, 32, 2, 5)}]}


def glyphs(_):
    return {"conditioning_byt5small": noise(1, 5, 1472)}


def seen(_):
    return {"clip_vision_output": SimpleNamespace(penultimate_hidden_states=noise(1, 257, 1280))}


def start_image(size):
    return seen(size) | {"concat_latent_image": like(video(16), size)}


def reference(size):
    return {"reference_latents": [like(still(16), size)]}


def camera(size):
    return start_image(size) | {"camera_conditions": noise(1, 24, size.frames, 8 * size.height, 8 * size.width)}


def speech(size):
    return reference(size) | {"audio_embed": noise(1, 25, TEXT, 4 * size.frames)}


def voice(size):
    return reference(size) | {"audio_embed": noise(1, size.frames, 8, 5, 1280)}


def pose(size):
    half = Size(frames=size.frames, height=size.height // 2, width=size.width // 2)
    return seen(size) | reference(size) | {"pose_video_latent": like(video(16), half)}


def motion(size):
    """Without a face, whose encoder has a fixed size and takes a CPU half a minute."""
    return start_image(size) | {"pose_video_latent": noise(1, 16, size.frames - 1, size.height, size.width)}


def music(size):
    return start_image(size) | {"audio_embed": noise(1, 4 * size.frames, 35), "fps": 30}


VIDEOS = {
    "MiniMax H3": H3,
    "MiniMax H3 with a keyframe": H3.given(keyframe),
    "MiniMax H3 with references": H3.but(config=dict(adaln_curve_grid=16, time_embed_dim=8)).given(picture_and_sound),
    "LTX-2": LTX_2,
    "LTX-2.3": LTX_2_3,
    "LTX-2.3 image-to-video": LTX_2_3.but(keeps_first_frame=True),
    "LTX-Video": LTX_VIDEO,
    "LTX-Video image-to-video": LTX_VIDEO.but(keeps_first_frame=True),
    "HunyuanVideo": HUNYUAN,
    "HunyuanVideo image-to-video": HUNYUAN.but("HunyuanVideoI2V", dict(in_channels=33), keeps_first_frame=True).given(
        lambda _: {"guiding_frame_index": 0}
    ),
    "HunyuanVideo 1.5": HUNYUAN.but(
        "HunyuanVideo15 HunyuanVideo15_SR_Distilled", HUNYUAN_1_5, latents=[video(32)], extras=glyphs
    ),
    "Wan text-to-video": WAN,
    "Wan image-to-video": WAN.but("WAN21_I2V WAN21_FunControl2V", extras=start_image),
    "Wan 2.2 5B": WAN.but("WAN22_T2V", dict(in_dim=48), latents=[video(48)], keeps_first_frame=True),
    "Wan Animate": WAN.but("WAN22_Animate", dict(in_dim=36, num_layers=5), extras=motion),
    "Wan Camera": WAN.but("WAN21_Camera WAN22_Camera", extras=camera),
    "Wan causal": WAN.but("WAN21_CausalAR_T2V"),
    "Wan HuMo": WAN.but("WAN21_HuMo", extras=voice),
    "Wan S2V": WAN.but("WAN22_S2V", dict(audio_dim=TEXT, audio_inject_layers=[0, 1]), extras=speech),
    "Wan SCAIL": WAN.but("WAN21_SCAIL WAN21_SCAIL2", extras=pose),
    "Wan VACE": WAN.but("WAN21_Vace", dict(num_layers=4, vace_layers=4, vace_in_dim=96)),
    "WanDancer": WAN.but("WAN22_WanDancer", dict(num_layers=9, audio_inject_layers=[0, 4]), extras=music),
    # At full noise its input is in the thousands, and drowns what the blocks add.
    "CogVideoX": Family("CogVideoX_T2V CogVideoX_I2V CogVideoX_Inpaint", COGVIDEO, [video(16)], denoise=0.5),
    "Cosmos 1": Family("CosmosT2V CosmosI2V", COSMOS_1, [video(16)]),
    "Cosmos Predict2": COSMOS_2,
    "Cosmos Predict2 image-to-video": COSMOS_2.but("CosmosI2VPredict2", latents=[video(16)], keeps_first_frame=True),
    "Kandinsky 5": KANDINSKY,
    "Mochi": Family("GenmoMochi", MOCHI, [video(12)], padded),
    "SeedVR2": Family("SeedVR2", SEEDVR, [video(16)], lambda size: {"condition": like(video(17), size)}),
}
